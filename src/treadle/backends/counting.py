"""What a back end would hold, without holding it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.caches import kv_bytes_per_token
from treadle.backends.cpu.kernels import choose_kernels
from treadle.backends.cpu.packer import matrix_spec, precision_of, segments
from treadle.backends.execution import Pools
from treadle.backends.formats import FLOAT_TYPES, FORMATS
from treadle.backends.interface import Activation, Expert, Floats, LowRank, StoredMatrix
from treadle.backends.layer_cache import LayerCache
from treadle.units import PAGE_SIZE, round_up

_TREE_BYTES_PER_TOKEN = 32  # all that a token costs the KV pool if no layer attends to everything


class CountingPacker:
    """A `Packer` that reads only shapes and types. Its total is the real packer's."""

    def __init__(self, backend: str | None, quantization: str | None, dtype: str) -> None:
        self.total_bytes = self.adapter_bytes = 0
        self._precision = precision_of(quantization, dtype)
        self._kernels = None if backend == "torch" else choose_kernels()
        self._value_bytes = _value_bytes(backend, dtype)

    def vector(self, values: Floats) -> None:
        self.total_bytes += 0 if self._kernels else len(values) * values.itemsize

    def matrix(self, stored: StoredMatrix) -> None:
        self.total_bytes += sum(map(self._bytes_of, segments(stored, self._precision)))
        if room := stored.adapters:
            # The kernels pad ranks, and the widths to whole vectors.
            sizes = (sum(round_up(n, 16) for n in part.shape) for part in stored.parts)
            values = sum(n * round_up(rank, 8) for n, rank in zip(sizes, room.ranks, strict=True))
            self.adapter_bytes += room.slots * values * self._value_bytes

    def experts(self, experts: Sequence[Expert], activation: Activation) -> None:
        self.total_bytes += sum(map(self._bytes_of, experts[0].matrices(activation))) * len(experts)

    def set_adapter(self, matrix: None, slot: int, parts: Sequence[LowRank | None]) -> None:
        raise NotImplementedError("a dry run loads no adapter")

    def finish(self) -> None:
        pass

    def _bytes_of(self, stored: StoredMatrix) -> int:
        if self._kernels:
            return matrix_spec(stored, self._precision).packed_bytes(self._kernels)
        values = sum(part.shape[0] * part.shape[1] for part in stored.parts)
        return (values + len(stored.bias or ())) * self._value_bytes


class CacheCosts(NamedTuple):
    """The bytes of one item of each pool."""

    per_token: int
    per_window_token: int
    per_state: int

    def total(self, pools: Pools) -> int:
        paged = pools.pages * self.per_token + pools.window_pages * self.per_window_token
        return paged * PAGE_SIZE + pools.state_slots * self.per_state


def cache_costs(
    layers: Sequence[LayerCache], backend: str | None, dtype: str, kv_dtype: str = "auto"
) -> CacheCosts:
    def per_token(layer: LayerCache) -> int:
        if backend == "torch":
            return 2 * layer.kv_heads * layer.head_dim * _value_bytes(backend, dtype)
        return kv_bytes_per_token(layer, "float16" if kv_dtype == "auto" else kv_dtype)

    full, window = (
        sum(per_token(layer) for layer in layers if layer.kind == kind)
        for kind in ("full", "window")
    )
    states = sum(layer.state_bytes for layer in layers)
    return CacheCosts(full or _TREE_BYTES_PER_TOKEN, window, states)


def _value_bytes(backend: str | None, dtype: str) -> int:
    """Of PyTorch's weights and KV."""
    return FORMATS[FLOAT_TYPES[dtype] if backend == "torch" else "f16"].block_bytes
