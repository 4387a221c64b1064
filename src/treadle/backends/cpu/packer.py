"""Packing a checkpoint's tensors for the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Format
from treadle.backends.formats import FORMATS
from treadle.backends.interface import Activation, Expert, Floats, StoredMatrix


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

    def matrix(self, stored: StoredMatrix) -> _native.Matrix:
        matrix = _native.Matrix(self._cpu, self._arena, matrix_spec(stored, self._quantization))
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
        return CpuExperts(list(map(self.matrix, gate_ups)), list(map(self.matrix, downs)))


def matrix_spec(stored: StoredMatrix, quantization: str | None) -> _native.MatrixSpec:
    """Unless quantization is asked for, its format holds all the parts' types without loss."""
    rows, columns = sum(part.shape[0] for part in stored.parts), stored.parts[0].shape[1]
    dtypes = {part.dtype for part in stored.parts}
    floats = {dtype for dtype in dtypes if FORMATS[dtype].is_float}
    # With 8-bit activations, the head alone would make a third of all of int8's error.
    if stored.vocabulary and quantization == "int8" and columns % FORMATS["q8_0"].block_values == 0:
        packed_as, dtypes = Format.coded, {"q8_0" if d in floats else d for d in dtypes}
    elif quantization and stored.min_bits <= 8:
        packed_as = Format["int8" if stored.min_bits == 8 else quantization]
    elif not floats:
        packed_as = Format.coded
    else:
        packed_as = Format[min(dtypes)] if len(dtypes) == 1 else Format.f32
    activation = _native.Activation[stored.activation or "none"]
    return _native.MatrixSpec(rows, columns, packed_as, list(dtypes), activation, stored.gated)
