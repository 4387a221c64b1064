"""Llama, and the families that differ from it in one block: Mistral, Qwen2, Qwen3 and Phi-3."""

from treadle.models.blocks import MixtureOfExperts, Mlp, SelfAttention
from treadle.models.decoder import Block, Decoder, Layer, PreNormLayer
from treadle.models.weights import Weights


class Llama(Decoder):
    def layer(self, weights: Weights) -> Layer:
        return PreNormLayer(
            weights.norm("input_layernorm"),
            self.mixer(weights),
            weights.norm("post_attention_layernorm"),
            self.mlp(weights),
        )

    def mixer(self, weights: Weights) -> Block:
        bias = self.config.raw.get("attention_bias", False)
        return SelfAttention.load(weights.under("self_attn"), bias=bias)

    def mlp(self, weights: Weights) -> Block:
        return Mlp.load(weights.under("mlp"), bias=self.config.raw.get("mlp_bias", False))


class Qwen2(Llama):
    def mixer(self, weights: Weights) -> Block:
        return SelfAttention.load(weights.under("self_attn"), bias=True, output_bias=False)


class Qwen3(Llama):
    """Dense, or with experts."""

    def mixer(self, weights: Weights) -> Block:
        bias = self.config.raw.get("attention_bias", False)
        return SelfAttention.load(weights.under("self_attn"), bias=bias, qk_norm=True)

    def mlp(self, weights: Weights) -> Block:
        if not weights.layer.experts:
            return super().mlp(weights)
        normalize = bool(self.config.raw.get("norm_topk_prob"))
        return MixtureOfExperts(weights.under("mlp"), "gate", normalize=normalize)


class Phi3(Llama):
    """Its checkpoints hold the projections fused."""

    def mixer(self, weights: Weights) -> Block:
        queries, keys = SelfAttention.widths(weights)
        fused = weights.projection("self_attn.qkv_proj", queries + 2 * keys)
        query, *key_and_value = fused.split(queries, keys, keys)
        output = weights.projection("self_attn.o_proj", self.config.hidden_size, queries)
        return SelfAttention(weights, query, key_and_value, output)

    def mlp(self, weights: Weights) -> Block:
        inner = weights.layer.mlp_size
        inputs = weights.projection("mlp.gate_up_proj", 2 * inner).split(inner, inner)
        down = weights.projection("mlp.down_proj", self.config.hidden_size, inner)
        return Mlp(weights, inputs, down)
