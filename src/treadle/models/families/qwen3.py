"""Qwen3, dense or with experts: Llama with a norm over each head of q and k."""

from typing import Any, ClassVar

from treadle.checkpoint.gguf.header import Header
from treadle.models.blocks import MixtureOfExperts, SelfAttention
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama
from treadle.models.families.qwen2 import Qwen2Family, window_in_later_layers
from treadle.models.family import Family, shape
from treadle.models.gguf_format import ATTENTION, EXPERTS, HEAD_NORMS, MLP, NORMS, GgufFormat
from treadle.models.settings import Settings
from treadle.models.weights import Weights


class Qwen3(Llama):
    def mixer(self, weights: Weights) -> Block:
        bias = self.config.raw.get("attention_bias", False)
        return SelfAttention.load(weights.under("self_attn"), bias=bias, qk_norm=True)

    def mlp(self, weights: Weights) -> Block:
        if not weights.layer.experts:
            return super().mlp(weights)
        normalize = bool(self.config.raw.get("norm_topk_prob"))
        return MixtureOfExperts(weights.under("mlp"), "gate", normalize=normalize)


class Qwen3Gguf(GgufFormat):
    name, model_type, architecture = "qwen3", "qwen3", "Qwen3ForCausalLM"
    weights, biases = ATTENTION | NORMS | HEAD_NORMS | MLP, ATTENTION


class Qwen3MoeGguf(GgufFormat):
    name, model_type, architecture = "qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"
    weights, biases = ATTENTION | NORMS | HEAD_NORMS | EXPERTS, ATTENTION

    def expert_settings(self, header: Header) -> dict[str, Any]:
        return {
            "num_experts": header.size("expert_count"),
            "num_experts_per_tok": header.size("expert_used_count"),
            "moe_intermediate_size": header.size("expert_feed_forward_length"),
            "norm_topk_prob": True,
        }


class Qwen3Family(Family):
    model_type, decoder, gguf = "qwen3", Qwen3, Qwen3Gguf()
    defaults = Qwen2Family.defaults | {"head_dim": 128}

    def complete(self, raw: Settings) -> None:
        window_in_later_layers(raw)


class SparseLayers(Family):
    """Qwen's way to say which layers have experts."""

    spellings: ClassVar = {"num_local_experts": "num_experts"}

    def layer_settings(self, raw: Settings, index: int) -> Settings:
        between = (index + 1) % raw.size("decoder_sparse_step", 1)
        is_dense = between or index in raw.sequence("mlp_only_layers")
        return Settings(raw, num_experts=0) if is_dense else raw


class Qwen3MoeFamily(SparseLayers):
    model_type, decoder, gguf = "qwen3_moe", Qwen3, Qwen3MoeGguf()
    defaults = shape(vocab=151936, hidden=2048, mlp=6144, layers=24, heads=32, context=32768)
    defaults |= {"num_key_value_heads": 4, "use_sliding_window": False, "sliding_window": 4096}
    defaults |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
