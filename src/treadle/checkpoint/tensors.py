"""Stored tensors and views of them. None is read before a back end packs it."""

from __future__ import annotations

import mmap
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.backends.formats import FORMATS
from treadle.backends.interface import Floats, StoredTensor, row_bytes

Slices = Iterator[tuple[int, memoryview]]
_SLICE_BYTES = 16 << 20


def row_batches(
    tensor: StoredTensor, start: int, stop: int | None, most_bytes: int = _SLICE_BYTES
) -> Iterator[range]:
    """Cut these rows into runs that are small enough to hold in memory."""
    stop = tensor.shape[0] if stop is None else stop
    step = max(1, min(most_bytes, _SLICE_BYTES) // row_bytes(tensor))
    return (range(first, min(first + step, stop)) for first in range(start, stop, step))


class Tensor(ABC):
    """The base of every `StoredTensor` that is read from a checkpoint."""

    dtype: str
    shape: tuple[int, ...]

    @abstractmethod
    def slices(self, start: int = 0, stop: int | None = None) -> Slices: ...

    def to_float32(self) -> StoredTensor:
        return self if self.dtype == "f32" else _Float32(self, dtype="f32")


@dataclass(frozen=True)
class FileTensor(Tensor):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        size = row_bytes(self)
        with self.path.open("rb") as file:
            for rows in row_batches(self, start, stop):
                at = self.offset + rows.start * size
                lead = at % mmap.ALLOCATIONGRANULARITY
                length = lead + len(rows) * size
                mapped = mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=at - lead)
                yield rows.start, memoryview(mapped)[lead:]
                mapped.madvise(mmap.MADV_DONTNEED)  # so the file never counts as resident memory


class View(Tensor):
    """Another tensor's values, picked or converted as they are read. By default, of its shape."""

    def __init__(self, base: StoredTensor, *shape: int, dtype: str | None = None) -> None:
        self.base = base
        self.dtype = dtype or base.dtype
        self.shape = shape or base.shape


class _Float32(View):
    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        for rows in row_batches(self, start, stop):
            for first, data in self.base.slices(rows.start, rows.stop):
                yield first, self._converted(data).cast("B")

    def _converted(self, data: memoryview) -> memoryview:
        import numpy as np

        if self.base.dtype == "f16":
            return np.frombuffer(data, np.float16).astype(np.float32).data
        if self.base.dtype == "bf16":
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).data
        from gguf import GGMLQuantizationType, dequantize

        blocks = np.frombuffer(data, np.uint8).reshape(-1, row_bytes(self.base))
        return dequantize(blocks, GGMLQuantizationType[self.base.dtype.upper()]).data


class _Rows(View):
    def __init__(self, base: StoredTensor, ranges: Sequence[range]) -> None:
        super().__init__(base, sum(map(len, ranges)), *base.shape[1:])
        self._ranges = ranges

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        stop, at = self.shape[0] if stop is None else stop, 0
        for rows in self._ranges:
            if wanted := rows[max(start - at, 0) : max(stop - at, 0)]:
                for first, data in self.base.slices(wanted.start, wanted.stop):
                    yield at + first - rows.start, data
            at += len(rows)


class _Columns(View):
    def __init__(self, base: StoredTensor, columns: range) -> None:
        super().__init__(base, base.shape[0], len(columns))
        self._columns = columns

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np

        stored = FORMATS[self.dtype]
        left = self._columns.start // stored.block_values * stored.block_bytes
        for first, data in self.base.slices(start, stop):
            rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes(self.base))
            yield first, rows[:, left : left + row_bytes(self)].ravel().data


class _Transposed(View):
    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np

        item = f"u{FORMATS[self.dtype].block_bytes}"
        for rows in row_batches(self, start, stop):
            result = np.empty((len(rows), self.shape[1]), item)
            for first, data in self.base.slices():
                stored = np.frombuffer(data, item).reshape(-1, self.shape[0])
                result[:, first : first + len(stored)] = stored[:, rows.start : rows.stop].T
            yield rows.start, result.data.cast("B")


class _Item(View):
    def __init__(self, base: StoredTensor, index: int) -> None:
        super().__init__(base, *base.shape[1:])
        self._index = index

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        size = row_bytes(self)
        for _, data in self.base.slices(self._index, self._index + 1):
            for rows in row_batches(self, start, stop):
                yield rows.start, data[rows.start * size : rows.stop * size]


def take_rows(tensor: StoredTensor, *ranges: range) -> StoredTensor:
    return tensor if ranges == (range(tensor.shape[0]),) else _Rows(tensor, ranges)


def take_columns(matrix: StoredTensor, columns: range) -> StoredTensor:
    if len(columns) == matrix.shape[1]:
        return matrix
    block = FORMATS[matrix.dtype].block_values
    cuts_a_block = columns.start % block or columns.stop % block
    return _Columns(matrix.to_float32() if cuts_a_block else matrix, columns)


def take_item(stack: StoredTensor, index: int) -> StoredTensor:
    return _Item(stack, index)


def transpose(matrix: StoredTensor) -> StoredTensor:
    floats = matrix if FORMATS[matrix.dtype].is_float else matrix.to_float32()
    return _Transposed(floats, *reversed(matrix.shape))


def read_floats(tensor: StoredTensor) -> Floats:
    """All the values of a small tensor. It spares most models the import of numpy."""
    if tensor.dtype not in ("f16", "bf16"):
        tensor = tensor.to_float32()
    data = b"".join(bytes(rows) for _, rows in tensor.slices())
    if tensor.dtype == "f16":
        return array("f", struct.unpack(f"<{len(data) // 2}e", data))
    if tensor.dtype == "bf16":
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[::2], data[1::2]
        return array("f", wide)
    return array("f", data)


def same_values(left: StoredTensor, right: StoredTensor) -> bool:
    """Whether two tensors of one shape hold the same numbers."""
    if left.dtype != right.dtype:
        left, right = left.to_float32(), right.to_float32()
    size = row_bytes(left)
    return all(
        bytes(data) == b"".join(bytes(d) for _, d in right.slices(first, first + len(data) // size))
        for first, data in left.slices()
    )
