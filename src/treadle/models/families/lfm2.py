"""LFM2: gated short convolutions between layers of attention."""

import math
from array import array
from typing import Any, ClassVar

from treadle.backends.interface import Activations, Norm
from treadle.backends.layer_cache import LayerCache
from treadle.checkpoint.gguf.header import Header
from treadle.checkpoint.tensors import read_floats, take_rows
from treadle.errors import ModelError
from treadle.models.blocks import Mlp, SelfAttention, head_columns
from treadle.models.config import FULL, ModelConfig, Settings
from treadle.models.decoder import Block, Decoder, Layer, PreNormLayer, Stream
from treadle.models.family import Family, shape
from treadle.models.gguf_format import QKV, GgufFormat, weights
from treadle.models.weights import Weights

CONV = "conv"


class Lfm2(Decoder):
    sized_by_layer_shape = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if config.raw.get("conv_bias"):
            raise ModelError("conv_bias in config.json is not supported")

    def layer(self, weights: Weights) -> Layer:
        is_conv, inner = weights.layer.layer_type == CONV, weights.layer.mlp_size
        inputs = [weights.projection(f"feed_forward.{name}", inner) for name in ("w1", "w3")]
        down = weights.projection("feed_forward.w2", self.config.hidden_size, inner)
        return PreNormLayer(
            weights.norm("operator_norm"),
            ShortConv(weights.under("conv"))
            if is_conv
            else self._attention(weights.under("self_attn")),
            weights.norm("ffn_norm"),
            Mlp(weights, inputs, down),
        )

    def final_norm(self, weights: Weights) -> Norm:
        return weights.norm("embedding_norm")

    def _attention(self, weights: Weights) -> Block:
        (queries, keys), width = SelfAttention.widths(weights), weights.layer.cache.head_dim
        return SelfAttention(
            weights,
            weights.projection("q_proj", queries),
            [weights.projection(name, keys) for name in ("k_proj", "v_proj")],
            weights.projection("out_proj", self.config.hidden_size, queries),
            query_norm=weights.norm("q_layernorm", width),
            key_norm=weights.norm("k_layernorm", width),
        )


class ShortConv:
    """`out_proj(c * convolve(b * x))`, where `in_proj` gives `[b | c | x]`."""

    def __init__(self, weights: Weights) -> None:
        cache, hidden = weights.layer.cache, weights.config.hidden_size
        own, taps = (
            head_columns(weights.shard.heads(weights.layer)[0], cache.value_dim),
            cache.conv_taps,
        )
        parts = weights.projection("in_proj", 3 * hidden).split(hidden, hidden, hidden)
        self._input = weights.pack(*(part.rows(own) for part in parts), min_bits=8)
        self._output = weights.pack_share(weights.projection("out_proj", hidden), own)
        conv = read_floats(take_rows(weights.tensor("conv.weight", hidden, 1, taps), own))
        self._taps = weights.vector(sum((conv[tap::taps] for tap in range(taps)), array("f")))
        self._index, self._width = weights.cache_index, len(own)

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops, width = stream.ops, self._width
        whole = ops.linear(x, self._input)
        b, c, x = (ops.columns(whole, part * width, width) for part in range(3))
        x = ops.multiply(c, ops.convolve(ops.multiply(b, x), self._index, self._taps))
        return ops.all_reduce(ops.linear(stream.narrow(x), self._output))


_LAYER = QKV | weights(
    attn_output="self_attn.out_proj", attn_norm="operator_norm", ffn_norm="ffn_norm"
)
_LAYER |= weights(attn_q_norm="self_attn.q_layernorm", attn_k_norm="self_attn.k_layernorm")
_LAYER |= weights(ffn_gate="feed_forward.w1", ffn_up="feed_forward.w3", ffn_down="feed_forward.w2")
_LAYER |= weights(
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")}
)


class _Gguf(GgufFormat):
    outer = GgufFormat.outer | weights(
        token_embd_norm="model.embedding_norm", output_norm="model.embedding_norm"
    )

    def settings(self, header: Header) -> dict[str, Any]:
        types = [FULL if heads else CONV for heads in header.per_layer("attention.head_count_kv")]
        own = {"layer_types": types, "conv_L_cache": header.size("shortconv.l_cache")}
        return super().settings(header) | own

    def mlp_size(self, header: Header) -> int | None:
        """In Ollama's files the key holds the size before it is adjusted."""
        gate = header.tensors.get("blk.0.ffn_gate.weight")
        return gate.shape[0] if gate else super().mlp_size(header)


class Lfm2Family(Family):
    model_type, decoder = "lfm2", Lfm2
    defaults = shape(vocab=65536, hidden=2560, mlp=12288, layers=32, heads=32, context=128000)
    defaults |= {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    defaults |= {"conv_L_cache": 3, "tie_word_embeddings": True, "eos_token_id": 2}
    defaults |= {
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    spellings: ClassVar = {
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    }
    gguf = _Gguf(
        "lfm2", architecture="Lfm2ForCausalLM", layer=_LAYER, block_auto_adjust_ff_dim=False
    )

    def complete(self, raw: Settings) -> None:
        layers = range(raw.size("num_hidden_layers"))
        full = raw.sequence("full_attn_idxs") if "full_attn_idxs" in raw else layers
        raw.setdefault("layer_types", [FULL if index in full else CONV for index in layers])

    def layer_settings(self, raw: Settings, index: int) -> Settings:
        if not raw["block_auto_adjust_ff_dim"]:
            return raw
        size = int(raw.size("intermediate_size") * 2 // 3 * raw.number("block_ffn_dim_multiplier"))
        return Settings(raw, intermediate_size=size + -size % raw.size("block_multiple_of"))

    def cache_and_heads(self, raw: Settings, layer_type: str) -> tuple[LayerCache, int]:
        if layer_type != CONV:
            return super().cache_and_heads(raw, layer_type)
        # Its columns are shared among ranks as if they were heads.
        hidden, taps = raw.size("hidden_size"), raw.size("conv_L_cache")
        heads = math.gcd(hidden, raw.size("num_attention_heads"))
        sizes = {"value_heads": heads, "value_dim": hidden // heads, "conv_taps": taps}
        return LayerCache("recurrent", heads, 0, **sizes), heads
