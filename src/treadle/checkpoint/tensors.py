"""Stored tensors and views of them. None is read before a back end packs it."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from treadle.backends.cpu.blocks import dequantize
from treadle.backends.formats import DEQUANTIZED, FORMATS, GROUP_VALUES, base_type, with_span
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
                yield first, dequantize(data, self.base.dtype, (1, *self.shape[1:])[-1])


class _Relabelled(View):
    """The same bytes, as another shape or type."""

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        if self.shape[0] == self.base.shape[0]:
            yield from self.base.slices(start, stop)
        else:  # a vector as a matrix of one row
            yield 0, memoryview(b"".join(bytes(data) for _, data in self.base.slices()))


class _CutBlocks(View):
    """Each block once for every span of it: see `backends/formats.py`."""

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np

        given, own = FORMATS[self.base.dtype], FORMATS[self.dtype]
        spans, size = given.block_values // own.block_values, own.block_bytes - 1
        for rows in row_batches(self, start, stop):
            for first, data in self.base.slices(rows.start, rows.stop):
                blocks = np.frombuffer(data, np.uint8).reshape(-1, 1, given.block_bytes)
                cut = np.empty((len(blocks), spans, size + 1), np.uint8)
                cut[..., :size] = blocks[..., :size]
                cut[..., size] = np.arange(spans) + spans * blocks[..., size:].sum(axis=2)
                yield first, cut.data.cast("B")


class Shuffled(View):
    """A matrix whose groups of one scale are scattered. `base` has its columns sorted by group."""

    def __init__(self, base: StoredTensor, groups: ColumnGroups) -> None:
        super().__init__(base, dtype=DEQUANTIZED)
        self.groups = groups

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np

        places = np.argsort(self.groups.order())
        for first, data in self.base.to_float32().slices(start, stop):
            rows = np.frombuffer(data, np.float32).reshape(-1, len(places))
            yield first, rows.take(places, axis=1).data.cast("B")


class ColumnGroups(Protocol):
    def order(self) -> list[int]:
        """The columns, group by group."""


class _EveryOtherRow(View):
    def __init__(self, base: StoredTensor, first: int) -> None:
        super().__init__(base, base.shape[0] // 2, *base.shape[1:])
        self._first = first

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np

        for first, data in self.base.slices(2 * start, stop and 2 * stop):
            skipped = (self._first - first) % 2
            rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes(self))[skipped::2]
            if len(rows):
                yield (first + skipped) // 2, rows.ravel().data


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
    def __init__(self, base: StoredTensor, ranges: Sequence[range]) -> None:
        super().__init__(base, base.shape[0], sum(map(len, ranges)))
        self._ranges = ranges

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np

        values, size = FORMATS[self.dtype][:2]
        runs = [slice(r.start // values * size, r.stop // values * size) for r in self._ranges]
        for first, data in self.base.slices(start, stop):
            rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes(self.base))
            yield first, np.hstack([rows[:, run] for run in runs]).data.cast("B")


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
    if isinstance(tensor, Shuffled):
        return Shuffled(take_rows(tensor.base, *ranges), tensor.groups)
    return tensor if ranges == (range(tensor.shape[0]),) else _Rows(tensor, ranges)


def every_other_row(tensor: StoredTensor, first: int) -> StoredTensor:
    return _EveryOtherRow(tensor, first)


def take_columns(matrix: StoredTensor, *ranges: range) -> StoredTensor:
    if ranges == (range(matrix.shape[1]),):
        return matrix
    block = FORMATS[matrix.dtype].block_values
    span = math.gcd(block, *(edge for columns in ranges for edge in (columns.start, columns.stop)))
    if span == block:
        return _Columns(matrix, ranges)
    if span < GROUP_VALUES:
        return _Columns(_Relabelled(matrix.to_float32(), dtype=DEQUANTIZED), ranges)
    is_inside = span < FORMATS[base_type(matrix.dtype)].block_values
    view = _CutBlocks if is_inside else _Relabelled
    return _Columns(view(matrix, dtype=with_span(matrix.dtype, span)), ranges)


def reshape(tensor: StoredTensor, *shape: int) -> StoredTensor:
    """Add dimensions of size 1."""
    return tensor if shape == tensor.shape else _Relabelled(tensor, *shape)


def take_item(stack: StoredTensor, index: int) -> StoredTensor:
    return _Item(stack, index)


def transpose(matrix: StoredTensor) -> StoredTensor:
    if not FORMATS[matrix.dtype].is_float:
        matrix = _Relabelled(matrix.to_float32(), dtype=DEQUANTIZED)
    return _Transposed(matrix, *reversed(matrix.shape))


def read_floats(tensor: StoredTensor) -> Floats:
    """All the values of a small tensor."""
    return array("f", b"".join(bytes(rows) for _, rows in tensor.to_float32().slices()))


def same_values(left: StoredTensor, right: StoredTensor) -> bool:
    """Whether two tensors of one shape hold the same numbers."""
    if left.dtype != right.dtype:
        left, right = left.to_float32(), right.to_float32()
    size = row_bytes(left)
    return all(
        bytes(data) == b"".join(bytes(d) for _, d in right.slices(first, first + len(data) // size))
        for first, data in left.slices()
    )
