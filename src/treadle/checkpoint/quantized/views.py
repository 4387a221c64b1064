"""Quantized matrices, put into blocks as they are read. A weight is `(code - zero) * scale`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.formats import DEQUANTIZED, GROUP_VALUES, SPANS, with_span
from treadle.checkpoint.safetensors import Array
from treadle.checkpoint.tensors import Slices, Tensor, row_batches
from treadle.errors import ModelError

Values = NDArray[Any]
_BATCH_BYTES = 2 << 20  # numpy's passes then stay in the cache
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_BLOCK_TYPES = {(4, False): "q4_0", (4, True): "q4_1", (8, False): "q8_0", (8, True): "u8_1"}


@dataclass(frozen=True)
class Table:
    """Numbers for each output channel, however the file lays them out."""

    array: Array
    is_transposed: bool = False  # channels run along its second axis
    bits: int = 0  # of each number, if several are packed into a word
    packs_channels: bool = False  # else a word has neighbouring numbers of one channel
    is_interleaved: bool = False
    is_less_one: bool = False

    def rows(self, rows: range) -> Values:
        stored = self.array.mapped()
        stored = stored.T if self.is_transposed else stored
        if not self.packs_channels:
            return self._unpacked(stored[rows.start : rows.stop])
        each = 32 // self.bits
        words = stored[rows.start // each : -(-rows.stop // each)]
        return self._unpacked(words.T).T[rows.start % each :][: len(rows)]

    def _unpacked(self, stored: Values) -> Values:
        if not self.bits:
            return as_numbers(stored, self.array.dtype)
        words = np.ascontiguousarray(stored).view(np.uint32)
        if self.is_less_one:
            words = words + np.uint32(0xFFFFFFFF // (2**self.bits - 1))
        codes = words.view(np.uint8) if self.bits == 8 else _nibbles(words.view(np.uint8))
        if self.is_interleaved:
            return codes.reshape(len(codes), -1, 8)[..., _AWQ_NIBBLES].reshape(codes.shape)
        return codes


@dataclass(frozen=True)
class Groups:
    """Which group each column is in."""

    indices: Array
    size: int

    def order(self) -> list[int]:
        indices = self.indices.mapped()
        order = np.argsort(indices, kind="stable")
        if not np.array_equal(indices[order], np.arange(len(order)) // self.size):
            raise ModelError(f"{self.indices.path} has a g_idx whose groups are not of one size")
        return list(map(int, order))


class Integers(Tensor):
    """With `groups`, its columns are sorted by them."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        codes: Table,
        scales: Table,
        zeros: Table | None,
        group_size: int,
        *,
        is_symmetric: bool,
        groups: Groups | None = None,
        is_shuffled: bool = False,
    ) -> None:
        self.shape, self._name, self._bits = shape, name, codes.bits or 8
        self._codes, self._scales, self._zeros = codes, scales, zeros
        self._group_size, self._is_symmetric = group_size, is_symmetric
        self._groups, self._is_shuffled = groups, is_shuffled
        span = math.gcd(group_size, shape[1], SPANS[-1])
        kind = _BLOCK_TYPES[self._bits, not is_symmetric]
        self.dtype = with_span(kind, span) if span >= GROUP_VALUES else DEQUANTIZED

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        order = self._groups.order() if self._groups else []
        if not self._is_shuffled and order != sorted(order):
            raise ModelError(f"{self._name} has a shuffled g_idx, but the config has no desc_act")
        for rows in row_batches(self, start, stop, _BATCH_BYTES):
            codes = self._unsigned(self._codes, rows)[:, : self.shape[1]]
            if self._is_shuffled:
                codes = codes.take(order, axis=1)
            yield rows.start, self._blocks(codes, rows).data.cast("B")

    def _unsigned(self, table: Table, rows: range) -> Values:
        values = table.rows(rows) if table.bits else per_row(table, rows)
        return values.view(np.uint8) ^ 128 if values.dtype == np.int8 else values

    def _blocks(self, codes: Values, rows: range) -> Values:
        scales, middle = per_row(self._scales, rows), 2 ** (self._bits - 1)
        zeros = self._unsigned(self._zeros, rows) if self._zeros else np.full(scales.shape, middle)
        if self._is_symmetric and (zeros != middle).any():
            raise ModelError(f"{self._name} has zero points, but the config says it is symmetric")
        step = 1 if self.dtype == DEQUANTIZED else GROUP_VALUES
        groups = np.arange(0, self.shape[1], step) // self._group_size
        scales, zeros = scales.take(groups, axis=1), zeros.take(groups, axis=1).astype(np.float32)
        if self.dtype == DEQUANTIZED:
            return np.ascontiguousarray((codes - zeros) * scales, np.float32)
        factors = [scales] if self._is_symmetric else [scales, -zeros * scales]
        head = np.stack(factors, axis=2).astype(np.float16).view(np.uint8)
        codes = codes.reshape(len(rows), -1, GROUP_VALUES)
        if self._bits == 4:
            codes = _halves_joined(codes)
        elif self._is_symmetric:
            codes = codes ^ 128
        return np.ascontiguousarray(np.concatenate([head, codes], axis=2))


class Fp8(Tensor):
    dtype = DEQUANTIZED

    def __init__(self, values: Array, scales: Array, block: tuple[int, int]) -> None:
        self.shape, self._values, self._scales, self._block = values.shape, values, scales, block

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        (height, width), stored = self._block, self._values.mapped()
        scales = as_numbers(self._scales.mapped(), self._scales.dtype)
        scales = scales.reshape(-(-self.shape[0] // height), -1)
        for rows in row_batches(self, start, stop, _BATCH_BYTES):
            values = _e4m3().take(stored[rows.start : rows.stop])
            values *= scales[np.array(rows) // height].repeat(width, axis=1)[:, : self.shape[1]]
            yield rows.start, values.data.cast("B")


class Mxfp4(Tensor):
    """Here a byte holds two neighbours. In GGUF's blocks they lie 16 apart."""

    dtype = "mxfp4"

    def __init__(self, shape: tuple[int, ...], codes: Array, exponents: Array) -> None:
        self.shape, self._codes, self._exponents = shape, codes, exponents

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        for rows in row_batches(self, start, stop, _BATCH_BYTES):
            pairs = self._codes.mapped()[rows.start : rows.stop].reshape(-1, GROUP_VALUES // 2)
            exponents = self._exponents.mapped()[rows.start : rows.stop].reshape(-1, 1)
            yield rows.start, np.hstack([exponents, _halves_joined(_nibbles(pairs))]).data.cast("B")


def as_numbers(stored: Values, dtype: str) -> Values:
    if dtype == "BF16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if dtype == "F16" else stored


def per_row(table: Table, rows: range) -> Values:
    """One number may stand for the whole matrix."""
    if math.prod(table.array.shape) == 1:
        return np.full((len(rows), 1), as_numbers(table.array.mapped(), table.array.dtype).ravel())
    return table.rows(rows).reshape(len(rows), -1)


def _nibbles(data: Values) -> Values:
    """A byte for each, the low one first."""
    wide = data.astype(np.uint16)
    codes: Values = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return codes


def _halves_joined(groups: Values) -> Values:
    joined: Values = groups[..., : GROUP_VALUES // 2] | groups[..., GROUP_VALUES // 2 :] << 4
    return joined


@cache
def _e4m3() -> Values:
    bits = np.arange(256)
    exponents, fractions = bits >> 3 & 15, bits % 8 / 8
    sizes = np.where(exponents, 1 + fractions, 2 * fractions) * 2.0 ** (exponents - 7)
    sizes[bits % 128 == 127] = np.nan
    return np.where(bits < 128, sizes, -sizes).astype(np.float32)
