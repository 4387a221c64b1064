"""What a back end would hold, without holding it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.kernels import choose_kernels
from treadle.backends.cpu.packer import matrix_spec
from treadle.backends.execution import Pools
from treadle.backends.formats import FLOAT_TYPES, FORMATS
from treadle.backends.interface import Activation, Floats, StoredTensor
from treadle.backends.layer_cache import LayerCache
from treadle.units import PAGE_SIZE

_TREE_BYTES_PER_TOKEN = 32  # all that a token costs the KV pool if no layer attends to everything


class CountingPacker:
    """A `Packer` that reads only shapes and types. Its total is the real packer's."""

    def __init__(self, backend: str | None, quantization: str | None, dtype: str) -> None:
        self.total_bytes = 0
        self._quantization = quantization
        self._kernels = None if backend == "torch" else choose_kernels()
        self._value_bytes = _value_bytes(backend, dtype)

    def vector(self, values: Floats) -> None:
        self.total_bytes += 0 if self._kernels else len(values) * values.itemsize

    def matrix(
        self,
        parts: Sequence[StoredTensor],
        bias: Floats | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        min_bits: int = 4,
        vocabulary: bool = False,
    ) -> None:
        if self._kernels:
            spec = matrix_spec(parts, self._quantization, min_bits, vocabulary)
            self.total_bytes += spec.packed_bytes(self._kernels)
        else:
            values = sum(part.shape[0] * part.shape[1] for part in parts) + len(bias or ())
            self.total_bytes += values * self._value_bytes

    def experts(
        self,
        gates: Sequence[StoredTensor],
        ups: Sequence[StoredTensor],
        downs: Sequence[StoredTensor],
        activation: Activation,
    ) -> None:
        """All experts are like the first, so no other is looked at."""
        before = self.total_bytes
        self.matrix([gates[0], ups[0]])
        self.matrix([downs[0]])
        self.total_bytes += (self.total_bytes - before) * (len(downs) - 1)


class CacheCosts(NamedTuple):
    """The bytes of one item of each pool."""

    per_token: int
    per_window_token: int
    per_state: int

    def total(self, pools: Pools) -> int:
        paged = pools.pages * self.per_token + pools.window_pages * self.per_window_token
        return paged * PAGE_SIZE + pools.state_slots * self.per_state


def cache_costs(layers: Sequence[LayerCache], backend: str | None, dtype: str) -> CacheCosts:
    full, window = (
        sum(2 * layer.kv_heads * layer.head_dim for layer in layers if layer.kind == kind)
        * _value_bytes(backend, dtype)
        for kind in ("full", "window")
    )
    states = sum(layer.state_bytes for layer in layers)
    return CacheCosts(full or _TREE_BYTES_PER_TOKEN, window, states)


def _value_bytes(backend: str | None, dtype: str) -> int:
    """Of PyTorch's weights and KV. The CPU back end's KV is f16."""
    return FORMATS[FLOAT_TYPES[dtype] if backend == "torch" else "f16"].block_bytes
