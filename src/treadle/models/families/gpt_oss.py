"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from typing import Any, ClassVar

from treadle.backends.interface import StoredTensor
from treadle.checkpoint.gguf.header import Header
from treadle.checkpoint.tensors import every_other_row, take_item, transpose
from treadle.errors import ModelError
from treadle.models.blocks import MixtureOfExperts, SelfAttention
from treadle.models.config import SLIDING, ModelConfig, Settings
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama
from treadle.models.family import Family, full_attention_every, shape
from treadle.models.gguf_format import ATTENTION, NORMS, GgufFormat, biases, experts, weights
from treadle.models.weights import Projection, Weights

_ACTIVATION = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}


class GptOss(Llama):
    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        for key, value in _ACTIVATION.items():
            if config.raw.get(key, value) != value:
                raise ModelError(f"{key} in config.json is supported only as {value}")

    def mixer(self, weights: Weights) -> Block:
        own, bias = weights.shard.heads(weights.layer)[0], self.config.raw["attention_bias"]
        sinks = weights.values("self_attn.sinks", weights.layer.heads)[own.start : own.stop]
        return SelfAttention.load(
            weights.under("self_attn"), bias=bias, sinks=weights.vector(sinks)
        )

    def mlp(self, weights: Weights) -> Block:
        mlp = weights.under("mlp")
        return _Experts(
            mlp, "router", normalize=True, router_bias=True, activation="clamped_swiglu"
        )


class _Experts(MixtureOfExperts):
    def projections(self, weights: Weights, index: int) -> list[Projection]:
        hidden, inner = weights.config.hidden_size, weights.layer.expert_size

        def item(name: str, *shape: int) -> StoredTensor:
            return take_item(weights.tensor(name, weights.layer.experts, *shape), index)

        def projection(name: str, outputs: int, inputs: int) -> Projection:
            if f"{name}_blocks" in weights:
                weight = item(f"{name}_blocks", outputs, inputs)
            elif weights.config.raw.gguf:
                weight = item(name, outputs, inputs)
            else:
                weight = transpose(item(name, inputs, outputs))
            return Projection(weight, item(f"{name}_bias", outputs))

        down = projection("down_proj", hidden, inner)
        if "gate_proj" in weights:
            return [
                projection("gate_proj", inner, hidden),
                projection("up_proj", inner, hidden),
                down,
            ]
        both = projection("gate_up_proj", 2 * inner, hidden)
        assert both.bias
        halves = (
            (every_other_row(it, first) for it in (both.weight, both.bias)) for first in (0, 1)
        )
        return [*(Projection(weight, bias) for weight, bias in halves), down]


_LAYER = (
    ATTENTION
    | weights(attn_out="self_attn.o_proj", ffn_gate_inp="mlp.router")
    | experts("mlp.experts")
)
del _LAYER["ffn_gate_up_exps.weight"]  # Ollama and llama.cpp join the two in different ways
_LAYER |= biases(_LAYER) | NORMS | weights(post_attention_norm="post_attention_layernorm")
_LAYER |= dict.fromkeys(("attn_sinks.weight", "attn_sinks"), "self_attn.sinks")


class _Gguf(GgufFormat):
    assumed: ClassVar = {"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False}

    def settings(self, header: Header) -> dict[str, Any]:
        return super().settings(header) | {
            "sliding_window": header.size("attention.sliding_window")
        }


class GptOssFamily(Family):
    model_type, decoder = "gpt_oss", GptOss
    defaults = shape(vocab=201088, hidden=2880, mlp=2880, layers=36, heads=64, context=131072)
    defaults |= {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    defaults |= {"num_experts": 128, "num_experts_per_tok": 4, "attention_bias": True}
    defaults |= {"rope_theta": 150_000.0, "rms_norm_eps": 1e-5}
    spellings: ClassVar = {"num_local_experts": "num_experts"}
    gguf = _Gguf("gpt-oss", "gptoss", architecture="GptOssForCausalLM", layer=_LAYER)

    def complete(self, raw: Settings) -> None:
        full_attention_every(raw, 2, SLIDING)
        yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        raw.setdefault(
            "rope_parameters", yarn | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
        )
