"""Gemma 3: window and full attention, and a norm on both sides of each block."""

from dataclasses import dataclass
from typing import ClassVar

from treadle.backends.interface import Activations, Norm, Ops
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import FULL, SLIDING, ModelConfig, Settings
from treadle.models.decoder import Block, Decoder, Layer, PreNormLayer, Stream
from treadle.models.family import Family, full_attention_every, shape
from treadle.models.weights import Weights


@dataclass(frozen=True)
class ThenNorm:
    block: Block
    norm: Norm

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        return stream.ops.norm(self.block(stream, x), None, self.norm)[0]


class Gemma3(Decoder):
    norm_offset = 1.0
    sized_by_layer_shape = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        config.raw.number("final_logit_softcapping", 0)

    def layer(self, weights: Weights) -> Layer:
        attention = self.attention(weights.under("self_attn"))
        return PreNormLayer(
            weights.norm("input_layernorm"),
            ThenNorm(attention, weights.norm("post_attention_layernorm")),
            weights.norm("pre_feedforward_layernorm"),
            ThenNorm(self.mlp(weights), weights.norm("post_feedforward_layernorm")),
        )

    def attention(self, weights: Weights) -> Block:
        raw = self.config.raw
        bias, scale = raw.get("attention_bias", False), raw.number("query_pre_attn_scalar") ** -0.5
        return SelfAttention.load(weights, bias=bias, qk_norm=True, scale=scale)

    def mlp(self, weights: Weights) -> Block:
        return Mlp.load(weights.under("mlp"))

    def embed(self, ops: Ops) -> Activations:
        return self.table(ops, self.config.hidden_size**0.5)

    def logits(self, ops: Ops, hidden: Activations) -> Activations:
        cap = self.config.raw.number("final_logit_softcapping", 0)
        logits = super().logits(ops, hidden)
        return ops.soft_cap(logits, cap) if cap else logits


class Gemma3Family(Family):
    model_type, decoder = "gemma3", Gemma3
    defaults = shape(vocab=262208, hidden=2304, mlp=9216, layers=26, heads=8, context=131072)
    defaults |= {"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    defaults |= {"sliding_window": 4096, "hidden_act": "gelu_pytorch_tanh"}
    defaults |= {"tie_word_embeddings": True, "eos_token_id": 1}
    spellings: ClassVar = {"hidden_activation": "hidden_act"}
    implements = ("final_logit_softcapping",)

    def complete(self, raw: Settings) -> None:
        full_attention_every(raw, raw.size("sliding_window_pattern", 6), SLIDING)
        ropes = raw.table("rope_parameters")
        full = {"rope_theta": raw.get("rope_theta", 1e6)} | ropes.table(FULL)
        sliding = {"rope_theta": raw.get("rope_local_base_freq", 1e4)} | ropes.table(SLIDING)
        raw["rope_parameters"] = {FULL: full | raw.table("rope_scaling"), SLIDING: sliding}
        raw.pop("rope_scaling", None)
