"""Qwen3.5, dense or with experts: gated DeltaNet layers between layers of gated attention."""

import math
from array import array
from dataclasses import replace

from treadle.backends.interface import Activations, DeltaNet
from treadle.backends.layer_cache import LayerCache
from treadle.checkpoint.tensors import read_floats, take_rows
from treadle.errors import ModelError
from treadle.models.blocks import MixtureOfExperts, Mlp, SelfAttention, head_columns
from treadle.models.config import ModelConfig, Settings
from treadle.models.decoder import Block, Stream
from treadle.models.families.llama import Llama
from treadle.models.families.qwen3 import SparseLayers
from treadle.models.family import Family, full_attention_every, shape
from treadle.models.weights import Weights, activation_of

LINEAR = "linear_attention"


class Qwen3_5(Llama):
    norm_offset = 1.0

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if activation_of(config) != "silu":
            raise ModelError("the DeltaNet layers of Qwen3.5 run only with the hidden_act 'silu'")

    def mixer(self, weights: Weights) -> Block:
        if weights.layer.cache.kind == "recurrent":
            return GatedDeltaNet(weights.under("linear_attn"))
        return self._gated_attention(weights.under("self_attn"))

    def mlp(self, weights: Weights) -> Block:
        if weights.layer.experts:
            return _SharedAndRoutedExperts(weights.under("mlp"))
        return super().mlp(weights)

    def _gated_attention(self, weights: Weights) -> Block:
        bias, width = self.config.raw.get("attention_bias", False), weights.layer.cache.head_dim
        queries, keys = SelfAttention.widths(weights)
        # Each head's query is stored next to its gate.
        both = weights.projection("q_proj", 2 * queries, bias=bias)
        runs = [range(start, start + width) for start in range(0, 2 * queries, width)]
        return SelfAttention(
            weights,
            both.rows(*runs[::2]),
            [weights.projection(name, keys, bias=bias) for name in ("k_proj", "v_proj")],
            weights.projection("o_proj", self.config.hidden_size, queries, bias=bias),
            gate=both.rows(*runs[1::2]),
            query_norm=weights.norm("q_norm", width),
            key_norm=weights.norm("k_norm", width),
        )


class GatedDeltaNet:
    """Linear attention, which keeps a state of a fixed size in place of keys and values."""

    def __init__(self, weights: Weights) -> None:
        cache, hidden = weights.layer.cache, weights.config.hidden_size
        heads, key_heads = weights.shard.heads(weights.layer)
        keys, values = cache.kv_heads * cache.head_dim, cache.value_heads * cache.value_dim
        own_values = head_columns(heads, cache.value_dim)
        own_qkv = [head_columns(key_heads, cache.head_dim, start) for start in (0, keys)]
        own_qkv.append(head_columns(heads, cache.value_dim, 2 * keys))
        self._input = weights.pack(
            weights.projection("in_proj_qkv", cache.conv_columns).rows(*own_qkv),
            weights.projection("in_proj_z", values).rows(own_values),
            weights.projection("in_proj_b", cache.value_heads).rows(heads),
            weights.projection("in_proj_a", cache.value_heads).rows(heads),
            min_bits=8,
        )
        output = weights.projection("out_proj", hidden, values)
        self._output = weights.pack_share(output, own_values)
        self._index = weights.cache_index
        taps, own = cache.conv_taps, slice(heads.start, heads.stop)
        stored_conv = weights.tensor("conv1d.weight", cache.conv_columns, 1, taps)
        conv = read_floats(take_rows(stored_conv, *own_qkv))
        self._delta_net = DeltaNet(
            weights.vector(sum((conv[tap::taps] for tap in range(taps)), array("f"))),
            weights.vector(-math.exp(a) for a in weights.values("A_log", cache.value_heads)[own]),
            weights.vector(weights.values("dt_bias", cache.value_heads)[own]),
            replace(weights, norm_offset=0.0).norm("norm", cache.value_dim),
        )

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops = stream.ops
        x = ops.delta_net(ops.linear(x, self._input), self._index, self._delta_net)
        return ops.all_reduce(ops.linear(stream.narrow(x), self._output))


class _SharedAndRoutedExperts:
    def __init__(self, weights: Weights) -> None:
        self._routed = MixtureOfExperts(weights, "gate", normalize=True)
        self._shared = Mlp.load(weights.under("shared_expert"))
        gate = weights.projection("shared_expert_gate", 1)
        self._shared_gate = weights.pack(gate, activation="sigmoid", min_bits=16)

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops = stream.ops
        shared = ops.multiply(self._shared.share(ops, x), ops.linear(x, self._shared_gate))
        return ops.all_reduce(ops.add(self._routed.share(ops, x, x), shared))


class LinearLayers(Family):
    """Qwen's way to give the sizes of DeltaNet layers."""

    def cache_and_heads(self, raw: Settings, layer_type: str) -> tuple[LayerCache, int]:
        if layer_type != LINEAR:
            return super().cache_and_heads(raw, layer_type)
        cache = LayerCache(
            "recurrent",
            raw.size("linear_num_key_heads"),
            raw.size("linear_key_head_dim"),
            value_heads=raw.size("linear_num_value_heads"),
            value_dim=raw.size("linear_value_head_dim"),
            conv_taps=raw.size("linear_conv_kernel_dim"),
        )
        return cache, cache.value_heads


class Qwen3_5Family(LinearLayers):
    model_type, decoder = "qwen3_5", Qwen3_5
    defaults = shape(vocab=248320, hidden=4096, mlp=12288, layers=32, heads=16, context=32768)
    defaults |= {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
    defaults |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
    defaults |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}
    defaults |= {"linear_conv_kernel_dim": 4}

    def complete(self, raw: Settings) -> None:
        full_attention_every(raw, raw.size("full_attention_interval", 4), LINEAR)
        raw |= {"attn_output_gate": True, "norm_topk_prob": True}


class Qwen3_5MoeFamily(Qwen3_5Family, SparseLayers):
    model_type = "qwen3_5_moe"
    defaults = Qwen3_5Family.defaults | {"num_key_value_heads": 2}
    defaults |= shape(vocab=248320, hidden=2048, mlp=None, layers=40, heads=16, context=32768)
    defaults |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    defaults |= {"shared_expert_intermediate_size": 512}
