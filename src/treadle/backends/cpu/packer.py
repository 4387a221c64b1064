"""Packing a checkpoint's tensors for the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Format
from treadle.backends.cpu.blocks import load_grid
from treadle.backends.formats import FORMATS
from treadle.backends.interface import Activation, Expert, Floats, LowRank, StoredMatrix

_WIDEST_PANEL = 32


class CpuMatrix(NamedTuple):
    segments: list[_native.Matrix]  # their outputs lie side by side
    part_rows: list[list[int]]  # of each segment's parts
    is_gated_apart: bool  # the two segments are a gate and its values
    input_order: Sequence[int] | None


class CpuExperts(NamedTuple):
    gate_ups: Sequence[_native.Matrix]
    downs: Sequence[_native.Matrix]


class CpuPacker:
    def __init__(self, cpu: _native.Cpu, precision: str | None) -> None:
        self._cpu = cpu
        self._precision = precision
        self._arena = _native.Arena()
        self.has_blocks = False  # that a checkpoint brought already quantized

    @property
    def total_bytes(self) -> int:
        return self._arena.total_bytes

    def vector(self, values: Floats) -> Floats:
        return values

    def matrix(self, stored: StoredMatrix) -> CpuMatrix:
        cut = segments(stored, self._precision)
        rows = [[part.shape[0] for part in each.parts] for each in cut]
        is_gated_apart = stored.gated and len(cut) > 1
        return CpuMatrix(list(map(self.segment, cut)), rows, is_gated_apart, stored.input_order)

    def segment(self, stored: StoredMatrix) -> _native.Matrix:
        for part in stored.parts:
            load_grid(part.dtype)
            self.has_blocks |= FORMATS[part.dtype].is_quantized
        matrix = _native.Matrix(self._cpu, self._arena, matrix_spec(stored, self._precision))
        self.fill(matrix, stored)
        if stored.bias is not None:
            matrix.set_bias(stored.bias)
        if stored.adapters and any(stored.adapters.ranks):
            matrix.reserve_adapters(stored.adapters.slots, sum(stored.adapters.ranks))
        return matrix

    def fill(self, matrix: _native.Matrix, stored: StoredMatrix) -> None:
        first_row = 0
        for part in stored.parts:
            for offset, data in part.slices():
                matrix.fill(first_row + offset, data, part.dtype)
            first_row += part.shape[0]

    def finish(self) -> None:
        pass

    def experts(self, experts: Sequence[Expert], activation: Activation) -> CpuExperts:
        gate_ups, downs = zip(*(it.matrices(activation) for it in experts), strict=True)
        return CpuExperts(list(map(self.segment, gate_ups)), list(map(self.segment, downs)))

    def set_adapter(self, matrix: CpuMatrix, slot: int, parts: Sequence[LowRank | None]) -> None:
        import numpy as np

        left = iter(parts)
        for segment, part_rows in zip(matrix.segments, matrix.part_rows, strict=True):
            firsts = accumulate(part_rows[:-1], initial=0)
            own = [(first, part) for first in firsts if (part := next(left))]
            rank = sum(len(part.down) for _, part in own)
            down = np.empty((rank, segment.columns), np.float32)
            up, at = np.zeros((sum(part_rows), rank), np.float32), 0
            for first, part in own:
                ranks = slice(at, at := at + len(part.down))
                down[ranks], up[first : first + len(part.up), ranks] = part
            if segment.has_adapters:
                segment.set_adapter(slot, down, up)


def precision_of(quantization: str | None, dtype: str) -> str | None:
    """`int8`, `int4`, `bfloat16`, or None to keep the weights as they are."""
    return quantization or (dtype if dtype == "bfloat16" else None)


def segments(stored: StoredMatrix, precision: str | None) -> list[StoredMatrix]:
    """Cut where the parts' type changes, or the widest type would set the size of all."""
    parts = stored.parts
    if stored.vocabulary or precision in ("int8", "int4") or len({p.dtype for p in parts}) == 1:
        return [stored]
    firsts = list(accumulate((part.shape[0] for part in parts), initial=0))
    cuts = [
        at
        for at in range(1, len(parts))
        if parts[at].dtype != parts[at - 1].dtype
        if stored.gated or firsts[at] % _WIDEST_PANEL == 0
    ]
    return [
        replace(
            stored,
            parts=parts[start:end],
            bias=stored.bias and stored.bias[firsts[start] : firsts[end]],
            activation=None if stored.gated and start else stored.activation,
            gated=False,
            adapters=(room := stored.adapters) and room._replace(ranks=room.ranks[start:end]),
        )
        for start, end in pairwise([0, *cuts, len(parts)])
    ]


def matrix_spec(stored: StoredMatrix, precision: str | None) -> _native.MatrixSpec:
    """Without a precision, its format holds all the parts' types without loss."""
    rows, columns = sum(part.shape[0] for part in stored.parts), stored.parts[0].shape[1]
    dtypes = {part.dtype for part in stored.parts}
    may_round = stored.min_bits <= 8
    if precision in ("int8", "int4") and may_round:
        packed_as = Format["int8" if stored.min_bits == 8 else precision]
    elif not any(FORMATS[dtype].is_float for dtype in dtypes):
        packed_as = Format.coded
    elif all(FORMATS[dtype].is_quantized for dtype in dtypes) and may_round:
        packed_as = Format.int8  # whose error is a quarter of FP8's
    elif precision == "bfloat16" and may_round:
        packed_as = Format.bf16_dot
    else:
        packed_as = Format[min(dtypes)] if dtypes in ({"f16"}, {"bf16"}) else Format.f32
    activation = _native.Activation[stored.activation or "none"]
    # With 8-bit activations, the head alone would make a third of all of int8's error.
    fine_input = stored.vocabulary or not may_round
    return _native.MatrixSpec(
        rows, columns, packed_as, sorted(dtypes), activation, stored.gated, fine_input
    )
