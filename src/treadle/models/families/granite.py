"""Granite: Llama with factors on its embeddings, scores, blocks and logits."""

from dataclasses import replace
from typing import Any

from treadle.backends.interface import Activations, Norm, Ops
from treadle.checkpoint.gguf.header import Header
from treadle.errors import ModelError
from treadle.models.adapters import Origin
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import FULL, ModelConfig, Settings
from treadle.models.decoder import Block, Layer, PreNormLayer
from treadle.models.families.llama import LLAMA_LAYER, Llama, PairedGguf
from treadle.models.family import Family, shape
from treadle.models.weights import Weights

_INPUTS, _OUTPUT = "shared_mlp.input_linear", "shared_mlp.output_linear"  # in Granite 4
# By their keys in GGUF files.
_FACTORS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite(Llama):
    """Its stream is kept divided by `residual_multiplier`, so the blocks join it as they are."""

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        for key in _FACTORS.values():
            if not config.raw.number(key):
                raise ModelError(f"{key} in config.json must be above 0")

    def layer(self, weights: Weights) -> Layer:
        return PreNormLayer(
            self._stream_norm(weights, "input_layernorm"),
            self.mixer(weights),
            self._stream_norm(weights, "post_attention_layernorm"),
            self.mlp(weights),
        )

    def mixer(self, weights: Weights) -> Block:
        raw = self.config.raw
        return SelfAttention.load(
            weights.under("self_attn"),
            bias=raw.get("attention_bias", False),
            rope=raw["position_embedding_type"] == "rope",
            scale=raw["attention_multiplier"],
        )

    def mlp(self, weights: Weights) -> Block:
        if not self.config.raw.gguf:
            return super().mlp(weights)
        # The file may be of Granite 4, whose adapters know the MLP by other names.
        hidden, inner = self.config.hidden_size, weights.layer.mlp_size
        fused = Origin(weights.prefix + _INPUTS, (2 * inner, hidden), range(hidden))
        parts = []
        for name, size, alias in (
            ("gate", (inner, hidden), replace(fused, row_picks=([range(inner)],))),
            ("up", (inner, hidden), replace(fused, row_picks=([range(inner, 2 * inner)],))),
            ("down", (hidden, inner), Origin(weights.prefix + _OUTPUT, (hidden, inner), range(0))),
        ):
            bias = self.config.raw.get("mlp_bias", False)
            part = weights.projection(f"mlp.{name}_proj", *size, bias=bias)
            parts.append(replace(part, origin=part.origin and replace(part.origin, alias=alias)))
        return Mlp(weights, parts[:2], parts[2])

    def final_norm(self, weights: Weights) -> Norm:
        return self._stream_norm(weights, "norm")

    def embed(self, ops: Ops) -> Activations:
        raw = self.config.raw
        return self.table(ops, raw["embedding_multiplier"] / raw["residual_multiplier"])

    def logits(self, ops: Ops, hidden: Activations) -> Activations:
        return super().logits(ops, ops.add(hidden, hidden, 0.5 / self.config.raw["logits_scaling"]))

    def _stream_norm(self, weights: Weights, module: str) -> Norm:
        norm = weights.norm(module)
        return replace(norm, eps=norm.eps / self.config.raw["residual_multiplier"] ** 2)


class _Gguf(PairedGguf):
    def settings(self, header: Header) -> dict[str, Any]:
        neutral = {"attention.scale": self.head_dim(header) ** -0.5}
        factors = {
            usual: header.own(own, float, neutral.get(own, 1.0)) for own, usual in _FACTORS.items()
        }
        has_rope = header.own("rope.scaling.finetuned", bool, True)
        positions = {"position_embedding_type": "rope" if has_rope else "nope"}
        return super().settings(header) | factors | positions


class GraniteFamily(Family):
    model_type, decoder = "granite", Granite
    defaults = shape(vocab=32000, hidden=4096, mlp=11008, layers=32, heads=32, context=2048)
    defaults |= dict.fromkeys(_FACTORS.values(), 1.0) | {"eos_token_id": 2}
    implements = tuple(_FACTORS.values())
    gguf = _Gguf("granite", architecture="GraniteForCausalLM", layer=LLAMA_LAYER)

    def complete(self, raw: Settings) -> None:
        raw.setdefault("position_embedding_type", "rope")


class Granite4(Granite):
    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if config.raw.get("num_local_experts", 8):
            raise ModelError(f"{config.raw.name} is not supported with experts")

    def mlp(self, weights: Weights) -> Block:
        hidden, inner = self.config.hidden_size, weights.layer.mlp_size
        inputs = weights.projection(_INPUTS, 2 * inner).split(inner, inner)
        return Mlp(weights, inputs, weights.projection(_OUTPUT, hidden, inner))


class Granite4Family(GraniteFamily):
    """Only those with neither Mamba layers nor experts, such as granite-4.0-micro."""

    model_type, decoder = "granitemoehybrid", Granite4

    def complete(self, raw: Settings) -> None:
        types = raw.sequence("layer_types") or ["mamba"] * raw.size("num_hidden_layers")
        raw["layer_types"] = [FULL if kind == "attention" else kind for kind in types]
        raw["intermediate_size"] = raw.size("shared_intermediate_size", 1024)
        raw.setdefault("position_embedding_type", "nope")
