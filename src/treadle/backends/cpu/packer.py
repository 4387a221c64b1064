"""Packing a checkpoint's tensors for the native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.cpu import _native
from treadle.backends.interface import StoredTensor
from treadle.errors import ModelError


@dataclass(frozen=True)
class CpuVector:
    data: bytes
    format: _native.Format


class CpuPacker:
    def __init__(self, cpu: _native.Cpu, quantization: str | None) -> None:
        self._cpu = cpu
        self._quantization = quantization
        self._arena = _native.Arena()

    @property
    def total_bytes(self) -> int:
        return self._arena.total_bytes

    def vector(self, tensor: StoredTensor) -> CpuVector:
        data = b"".join(bytes(rows) for _, rows in tensor.slices())
        return CpuVector(data, _native.Format[tensor.dtype])

    def matrix(
        self,
        parts: Sequence[StoredTensor],
        biases: Sequence[StoredTensor] = (),
        *,
        gated: bool = False,
        sensitive: bool = False,
    ) -> _native.Matrix:
        rows, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
        packed_as = self._format(parts, sensitive)
        matrix = _native.Matrix(self._cpu, self._arena, rows, columns, packed_as, gated)
        first_row = 0
        for index, part in enumerate(parts):
            for offset, data in part.slices():
                matrix.fill(first_row + offset, data, _native.Format[part.dtype])
            if biases:
                bias = self.vector(biases[index])
                matrix.fill_bias(first_row, bias.data, bias.format)
            first_row += part.shape[0]
        return matrix

    def _format(self, parts: Sequence[StoredTensor], sensitive: bool) -> _native.Format:
        if self._quantization:
            return _native.Format["int8" if sensitive else self._quantization]
        dtypes = sorted({part.dtype for part in parts})
        if len(dtypes) > 1:
            raise ModelError(f"one layer's projections mix the types {' and '.join(dtypes)}")
        return _native.Format[dtypes[0]]
