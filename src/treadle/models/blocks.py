"""The blocks that layers are made of. Each takes whole projections and keeps its rank's share."""

from __future__ import annotations

from functools import partial
from typing import Self

from treadle.backends.interface import (
    Activations,
    Attention,
    Expert,
    Norm,
    Ops,
    Vector,
)
from treadle.checkpoint.tensors import take_columns, take_item, take_rows
from treadle.models.decoder import Stream
from treadle.models.rope import make_rope
from treadle.models.weights import Projection, Weights, activation_of


def head_columns(heads: range, width: int, start: int = 0) -> range:
    return range(start + heads.start * width, start + heads.stop * width)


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
        queries, keys = head_columns(heads, width), head_columns(kv_heads, width)
        parts = [query.rows(queries), *(part.rows(keys) for part in key_and_value)]
        self._input = weights.pack(*parts, *([gate.rows(queries)] if gate else []), min_bits=8)
        self._output = weights.pack_share(output, queries)
        self._index = weights.cache_index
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
        count, experts = weights.layer.experts, weights.under("experts")
        shares = experts.each(range(count), partial(self._expert, experts), kind=lambda _: None)
        self._experts = weights.packer.experts(shares, activation_of(weights.config))
        # A small error in a score picks another expert, so the router is never quantized.
        self._router = weights.pack(weights.projection(router, count), min_bits=16)
        self._choice = (weights.config.raw.size("num_experts_per_tok"), normalize, scales)

    @staticmethod
    def _expert(weights: Weights, index: int) -> Expert:
        """This rank's share of its gate, up and down. Each has a tensor, or all are stacked."""
        hidden, count = weights.config.hidden_size, weights.layer.experts
        inner, own = weights.layer.expert_size, weights.shard.split(weights.layer.expert_size)
        if "gate_up_proj" in weights and "0.gate_proj.weight" not in weights:
            gate_up = take_item(weights.tensor("gate_up_proj", count, 2 * inner, hidden), index)
            inputs = Projection(gate_up).split(inner, inner)
            down = take_item(weights.tensor("down_proj", count, hidden, inner), index)
        else:
            inputs = [weights.projection(f"{index}.{name}_proj", inner) for name in ("gate", "up")]
            down = weights.tensor(f"{index}.down_proj.weight", hidden, inner)
        gate, up = (take_rows(part.weight, own) for part in inputs)
        return Expert(gate, up, take_columns(down, own))

    def share(self, ops: Ops, x: Activations, routed_by: Activations) -> Activations:
        """This rank's part of the result."""
        return ops.moe(x, ops.linear(routed_by, self._router), self._experts, *self._choice)

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        return stream.ops.all_reduce(self.share(stream.ops, x, x))
