"""The native memory behind each layer's cache."""

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import KvFormat
from treadle.backends.execution import Pools
from treadle.backends.layer_cache import LayerCache
from treadle.errors import ConfigError
from treadle.units import PAGE_SIZE


def kv_bytes_per_token(cache: LayerCache, kv_dtype: str) -> int:
    return cache.kv_heads * _native.kv_page_bytes(KvFormat[kv_dtype], cache.head_dim) // PAGE_SIZE


class Caches:
    """The layers of one kind share a pool."""

    def __init__(self, layers: list[LayerCache], pools: Pools) -> None:
        self.layers = layers
        self._kv: dict[str, _native.KvCache] = {}
        self._states: _native.StateCache | None = None
        try:
            for kind, pages in (("full", pools.pages), ("window", pools.window_pages)):
                if shapes := [_kv_shape(c) for c in layers if c.kind == kind]:
                    self._kv[kind] = _native.KvCache(pages, shapes, KvFormat[pools.kv_dtype])
            if states := [_state_shape(c) for c in layers if c.kind == "recurrent"]:
                self._states = _native.StateCache(pools.state_slots, states)
        except MemoryError:
            raise ConfigError("the KV pool cannot be reserved: lower --max-total-tokens") from None

    def kv(self, layer: int) -> tuple[_native.KvCache, int]:
        """The pool that this layer reads, and its index there."""
        if self.layers[layer].kind == "shared":
            layer = self.layers[layer].source
        return self._kv[self.layers[layer].kind], self._index_in_pool(layer)

    def state(self, layer: int) -> tuple[_native.StateCache, int]:
        assert self._states, "no layer is recurrent"
        return self._states, self._index_in_pool(layer)

    def pool(self, kind: str) -> _native.KvCache | _native.StateCache | None:
        return self._states if kind == "recurrent" else self._kv.get(kind)

    def copy_state(self, source: int, target: int) -> None:
        if self._states:  # a pipeline stage may have no recurrent layer
            self._states.copy(source, target)

    def _index_in_pool(self, layer: int) -> int:
        return sum(other.kind == self.layers[layer].kind for other in self.layers[:layer])


def _kv_shape(cache: LayerCache) -> _native.KvShape:
    return _native.KvShape(cache.kv_heads, cache.head_dim)


def _state_shape(cache: LayerCache) -> _native.StateShape:
    return _native.StateShape(
        cache.kv_heads, cache.head_dim, cache.value_heads, cache.value_dim, cache.conv_taps
    )
