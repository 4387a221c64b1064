"""Packing a checkpoint's tensors for the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Format
from treadle.backends.formats import FORMATS
from treadle.backends.interface import Activation, Expert, Floats, StoredMatrix

_WIDEST_PANEL = 32
Segments = list[_native.Matrix]  # whose outputs lie side by side


class CpuExperts(NamedTuple):
    gate_ups: list[_native.Matrix]
    downs: list[_native.Matrix]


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

    def matrix(self, stored: StoredMatrix) -> Segments:
        return [self.segment(each) for each in segments(stored, self._precision)]

    def segment(self, stored: StoredMatrix) -> _native.Matrix:
        self.has_blocks |= any(not FORMATS[part.dtype].is_float for part in stored.parts)
        matrix = _native.Matrix(self._cpu, self._arena, matrix_spec(stored, self._precision))
        self.fill(matrix, stored)
        if stored.bias is not None:
            matrix.set_bias(stored.bias)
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
        gate_ups = [StoredMatrix([it.gate, it.up], None, activation, gated=True) for it in experts]
        downs = [StoredMatrix([it.down]) for it in experts]
        return CpuExperts(list(map(self.segment, gate_ups)), list(map(self.segment, downs)))


def precision_of(quantization: str | None, dtype: str) -> str | None:
    """`int8`, `int4`, `bfloat16`, or None to keep the weights as they are."""
    return quantization or (dtype if dtype == "bfloat16" else None)


def segments(stored: StoredMatrix, precision: str | None) -> list[StoredMatrix]:
    """Cut where the parts' type changes, or the widest type would set the size of all."""
    runs = [list(run) for _, run in groupby(stored.parts, key=lambda part: part.dtype)]
    sizes = [sum(part.shape[0] for part in run) for run in runs]
    is_whole = stored.gated or stored.vocabulary or precision in ("int8", "int4")
    if is_whole or len(runs) == 1 or any(size % _WIDEST_PANEL for size in sizes[:-1]):
        return [stored]
    return [
        replace(stored, parts=run, bias=stored.bias and stored.bias[end - size : end])
        for run, size, end in zip(runs, sizes, accumulate(sizes), strict=True)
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
    elif precision == "bfloat16" and may_round:
        packed_as = Format.bf16_dot
    else:
        packed_as = Format[min(dtypes)] if len(dtypes) == 1 else Format.f32
    activation = _native.Activation[stored.activation or "none"]
    # With 8-bit activations, the head alone would make a third of all of int8's error.
    fine_input = stored.vocabulary or not may_round
    return _native.MatrixSpec(
        rows, columns, packed_as, list(dtypes), activation, stored.gated, fine_input
    )
