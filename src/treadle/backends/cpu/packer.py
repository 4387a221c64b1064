"""Packing a checkpoint's tensors for the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import DataType, Format
from treadle.backends.formats import BLOCKS
from treadle.backends.interface import Activation, Floats, StoredTensor


class CpuExperts(NamedTuple):
    gate_ups: list[_native.Matrix]
    downs: list[_native.Matrix]


class CpuPacker:
    def __init__(self, cpu: _native.Cpu, quantization: str | None) -> None:
        self._cpu = cpu
        self._quantization = quantization
        self._arena = _native.Arena()

    @property
    def total_bytes(self) -> int:
        return self._arena.total_bytes

    def vector(self, values: Floats) -> Floats:
        return values

    def matrix(
        self,
        parts: Sequence[StoredTensor],
        bias: Floats | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        min_bits: int = 4,
        vocabulary: bool = False,
    ) -> _native.Matrix:
        dtypes: set[str] = {part.dtype for part in parts}
        packed_as, columns = self._format(dtypes, min_bits), parts[0].shape[1]
        # With 8-bit activations, the head alone would make a third of all of int8's error.
        if vocabulary and self._quantization == "int8" and columns % BLOCKS["q8_0"][0] == 0:
            packed_as, dtypes = Format.coded, {d if _is_block(d) else "q8_0" for d in dtypes}
        spec = _native.MatrixSpec(
            sum(part.shape[0] for part in parts),
            columns,
            packed_as,
            [DataType[dtype] for dtype in dtypes],
            _native.Activation[activation or "none"],
            gated,
        )
        matrix, first_row = _native.Matrix(self._cpu, self._arena, spec), 0
        for part in parts:
            for offset, data in part.slices():
                matrix.fill(first_row + offset, data, DataType[part.dtype])
            first_row += part.shape[0]
        if bias is not None:
            matrix.set_bias(bias)
        return matrix

    def experts(
        self,
        gates: Sequence[StoredTensor],
        ups: Sequence[StoredTensor],
        downs: Sequence[StoredTensor],
        activation: Activation,
    ) -> CpuExperts:
        pairs = zip(gates, ups, strict=True)
        gate_ups = [self.matrix(pair, activation=activation, gated=True) for pair in pairs]
        return CpuExperts(gate_ups, [self.matrix([down]) for down in downs])

    def _format(self, dtypes: set[str], min_bits: int) -> Format:
        """Unless quantization is asked for, one that holds all these types without loss."""
        if self._quantization and min_bits <= 8:
            return Format["int8" if min_bits == 8 else self._quantization]
        if all(map(_is_block, dtypes)):
            return Format.coded
        return Format[min(dtypes)] if len(dtypes) == 1 else Format.f32


def _is_block(dtype: str) -> bool:
    return BLOCKS[dtype][0] > 1
