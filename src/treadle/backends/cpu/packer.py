"""Packing a checkpoint's tensors for the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Format
from treadle.backends.formats import FORMATS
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
        spec = matrix_spec(parts, self._quantization, min_bits, vocabulary, activation, gated)
        matrix, first_row = _native.Matrix(self._cpu, self._arena, spec), 0
        for part in parts:
            for offset, data in part.slices():
                matrix.fill(first_row + offset, data, part.dtype)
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


def matrix_spec(
    parts: Sequence[StoredTensor],
    quantization: str | None,
    min_bits: int = 4,
    vocabulary: bool = False,
    activation: Activation | None = None,
    gated: bool = False,
) -> _native.MatrixSpec:
    """Unless quantization is asked for, its format holds all the parts' types without loss."""
    dtypes, columns = {part.dtype for part in parts}, parts[0].shape[1]
    floats = {dtype for dtype in dtypes if FORMATS[dtype].is_float}
    # With 8-bit activations, the head alone would make a third of all of int8's error.
    if vocabulary and quantization == "int8" and columns % FORMATS["q8_0"].block_values == 0:
        packed_as, dtypes = Format.coded, {"q8_0" if d in floats else d for d in dtypes}
    elif quantization and min_bits <= 8:
        packed_as = Format["int8" if min_bits == 8 else quantization]
    elif not floats:
        packed_as = Format.coded
    else:
        packed_as = Format[min(dtypes)] if len(dtypes) == 1 else Format.f32
    rows, native_activation = (
        sum(part.shape[0] for part in parts),
        _native.Activation[activation or "none"],
    )
    return _native.MatrixSpec(rows, columns, packed_as, list(dtypes), native_activation, gated)
