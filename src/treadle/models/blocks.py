"""The blocks that layers are made of. Each takes whole projections and keeps its rank's share."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Self

from treadle.backends.interface import Activations, Attention, DeltaNet, Norm, Ops, Vector
from treadle.checkpoint.tensors import read_floats, take_columns, take_item, take_rows
from treadle.models.decoder import Stream
from treadle.models.rope import make_rope
from treadle.models.weights import Projection, Weights, activation_of


def _columns(heads: range, width: int, start: int = 0) -> range:
    return range(start + heads.start * width, start + heads.stop * width)


def _cache_index(weights: Weights) -> int:
    return weights.index - weights.shard.layers(weights.config).start


class SelfAttention:
    """Causal attention, with the heads, window and RoPE that `config.json` gives this layer."""

    def __init__(
        self,
        weights: Weights,
        query: Projection,
        key_and_value: list[Projection],
        output: Projection,
        gate: Projection | None = None,
        *,
        rope: bool = True,
        scale: float | None = None,
        **norms: Norm | None,
    ) -> None:
        layer, width = weights.layer, weights.layer.cache.head_dim
        heads, kv_heads = weights.shard.heads(layer)
        queries, keys = _columns(heads, width), _columns(kv_heads, width)
        parts = [query.rows(queries), *(part.rows(keys) for part in key_and_value)]
        self._input = weights.pack(*parts, *([gate.rows(queries)] if gate else []), min_bits=8)
        self._output = weights.pack_share(output, queries)
        self._index = _cache_index(weights)
        self._attention = Attention(
            len(heads),
            width**-0.5 if scale is None else scale,
            make_rope(weights.config, layer, weights.context_length) if rope else None,
            gated=gate is not None,
            **norms,
        )

    @classmethod
    def load(
        cls,
        weights: Weights,
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        qk_norm: bool = False,
        rope: bool = True,
        scale: float | None = None,
    ) -> Self:
        """From `q_proj`, `k_proj`, `v_proj`, `o_proj`, and if asked `q_norm` and `k_norm`."""
        queries, keys = cls.widths(weights)
        output_bias = bias if output_bias is None else output_bias
        return cls(
            weights,
            weights.projection("q_proj", queries, bias=bias),
            [weights.projection(name, keys, bias=bias) for name in ("k_proj", "v_proj")],
            weights.projection("o_proj", weights.config.hidden_size, queries, bias=output_bias),
            rope=rope,
            scale=scale,
            query_norm=weights.norm("q_norm", weights.layer.cache.head_dim) if qk_norm else None,
            key_norm=weights.norm("k_norm", weights.layer.cache.head_dim) if qk_norm else None,
        )

    @staticmethod
    def widths(weights: Weights) -> tuple[int, int]:
        """Of all the layer's queries, and of all its keys."""
        cache = weights.layer.cache
        return weights.layer.heads * cache.head_dim, cache.kv_heads * cache.head_dim

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops = stream.ops
        x = ops.attention(ops.linear(x, self._input), self._index, self._attention)
        return ops.all_reduce(ops.linear(stream.narrow(x), self._output))


class GatedDeltaNet:
    """Linear attention, which keeps a state of a fixed size in place of keys and values."""

    def __init__(self, weights: Weights) -> None:
        cache, hidden = weights.layer.cache, weights.config.hidden_size
        heads, key_heads = weights.shard.heads(weights.layer)
        keys, values = cache.kv_heads * cache.head_dim, cache.value_heads * cache.value_dim
        own_values = _columns(heads, cache.value_dim)
        own_qkv = [_columns(key_heads, cache.head_dim, start) for start in (0, keys)]
        own_qkv.append(_columns(heads, cache.value_dim, 2 * keys))
        self._input = weights.pack(
            weights.projection("in_proj_qkv", cache.conv_columns).rows(*own_qkv),
            weights.projection("in_proj_z", values).rows(own_values),
            weights.projection("in_proj_b", cache.value_heads).rows(heads),
            weights.projection("in_proj_a", cache.value_heads).rows(heads),
            min_bits=8,
        )
        output = weights.projection("out_proj", hidden, values)
        self._output = weights.pack_share(output, own_values)
        self._index = _cache_index(weights)
        taps, own = cache.conv_taps, slice(heads.start, heads.stop)
        stored_conv = weights.tensor("conv1d.weight", cache.conv_columns, 1, taps)
        conv = read_floats(take_rows(stored_conv, *own_qkv))
        self._delta_net = DeltaNet(
            weights.vector(value for tap in range(taps) for value in conv[tap::taps]),
            weights.vector(-math.exp(a) for a in weights.values("A_log", cache.value_heads)[own]),
            weights.vector(weights.values("dt_bias", cache.value_heads)[own]),
            replace(weights, norm_offset=0.0).norm("norm", cache.value_dim),
        )

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops = stream.ops
        x = ops.delta_net(ops.linear(x, self._input), self._index, self._delta_net)
        return ops.all_reduce(ops.linear(stream.narrow(x), self._output))


class Mlp:
    """`down(activation(up(x)))`, or with two inputs `down(activation(gate(x)) * up(x))`."""

    def __init__(self, weights: Weights, inputs: list[Projection], down: Projection) -> None:
        own = weights.shard.split(weights.layer.mlp_size)
        parts, activation = [part.rows(own) for part in inputs], activation_of(weights.config)
        self._up = weights.pack(*parts, activation=activation, gated=len(parts) == 2)
        min_bits = 8 if weights.config.is_outer_layer(weights.index) else 4
        self._down = weights.pack_share(down, own, min_bits)

    @classmethod
    def load(cls, weights: Weights, *, bias: bool = False) -> Self:
        """From `gate_proj`, `up_proj` and `down_proj`."""
        hidden, inner = weights.config.hidden_size, weights.layer.mlp_size
        inputs = [weights.projection(name, inner, bias=bias) for name in ("gate_proj", "up_proj")]
        return cls(weights, inputs, weights.projection("down_proj", hidden, inner, bias=bias))

    def share(self, ops: Ops, x: Activations) -> Activations:
        """This rank's part of the result."""
        return ops.linear(ops.linear(x, self._up), self._down)

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        return stream.ops.all_reduce(self.share(stream.ops, x))


class MixtureOfExperts:
    """Every rank holds its share of the width of every expert, so all have equal work."""

    def __init__(
        self, weights: Weights, router: str, *, normalize: bool, scales: Vector | None = None
    ) -> None:
        count, own = weights.layer.experts, weights.shard.split(weights.layer.expert_size)
        experts = [self._expert(weights.under("experts"), index) for index in range(count)]
        self._experts = weights.packer.experts(
            [take_rows(gate.weight, own) for gate, _, _ in experts],
            [take_rows(up.weight, own) for _, up, _ in experts],
            [take_columns(down.weight, own) for _, _, down in experts],
            activation_of(weights.config),
        )
        # A small error in a score picks another expert, so the router is never quantized.
        self._router = weights.pack(weights.projection(router, count), min_bits=16)
        self._choice = (weights.config.raw.size("num_experts_per_tok"), normalize, scales)

    @staticmethod
    def _expert(weights: Weights, index: int) -> list[Projection]:
        """Its gate, up and down, whether each has a tensor or all experts are stacked."""
        hidden, count = weights.config.hidden_size, weights.layer.experts
        inner = weights.layer.expert_size
        if "gate_up_proj" in weights and "0.gate_proj.weight" not in weights:
            gate_up = take_item(weights.tensor("gate_up_proj", count, 2 * inner, hidden), index)
            down = take_item(weights.tensor("down_proj", count, hidden, inner), index)
            return [*Projection(gate_up).split(inner, inner), Projection(down)]
        inputs = [weights.projection(f"{index}.{name}_proj", inner) for name in ("gate", "up")]
        return [*inputs, weights.projection(f"{index}.down_proj", hidden, inner)]

    def share(self, ops: Ops, x: Activations, routed_by: Activations) -> Activations:
        """This rank's part of the result."""
        return ops.moe(x, ops.linear(routed_by, self._router), self._experts, *self._choice)

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        return stream.ops.all_reduce(self.share(stream.ops, x, x))
