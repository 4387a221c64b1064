"""Mistral Small 3 and Ministral 3, whose queries grow with each multiple of the trained context."""

from typing import Any, ClassVar

from treadle.checkpoint.gguf.header import Header
from treadle.models.blocks import SelfAttention
from treadle.models.config import FULL, Settings, without_nulls
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama, PairedGguf
from treadle.models.families.mistral import MistralFamily
from treadle.models.family import Family, shape
from treadle.models.gguf_format import ATTENTION, MLP, NORMS
from treadle.models.weights import Weights

_GROWTH, _TRAINED_LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"


class Mistral3(Llama):
    def mixer(self, weights: Weights) -> Block:
        rope = self.config.rope[FULL]
        growth = rope.number(_GROWTH, 0)
        period = rope.size(_TRAINED_LENGTH) if growth else 1
        return SelfAttention.load(weights.under("self_attn"), growth=growth, growth_period=period)


class _Gguf(PairedGguf):
    spellings: ClassVar = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    }

    def settings(self, header: Header) -> dict[str, Any]:
        found = super().settings(header)
        found["rope_parameters"][_GROWTH] = header.own("attention.temperature_scale", float, 0.0)
        return found


class Ministral3Family(Family):
    model_type, decoder = "ministral3", Mistral3
    defaults = shape(vocab=131072, hidden=4096, mlp=14336, layers=34, heads=32, context=262144)
    defaults |= {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "eos_token_id": 2}

    def complete(self, raw: Settings) -> None:
        yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _TRAINED_LENGTH: 16384}
        yarn |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        yarn["max_position_embeddings"] = raw["max_position_embeddings"]
        raw.setdefault("rope_parameters", yarn | {_GROWTH: 0.1})


class Mistral3Family(Family):
    """A vision model, whose text part is a `mistral` or a `ministral3`."""

    model_type, decoder = "mistral3", Mistral3
    gguf = _Gguf(
        "mistral3",
        architecture="Mistral3ForConditionalGeneration",
        layer=NORMS | ATTENTION | MLP,
        sliding_window=None,
    )

    def read(self, stored: dict[str, Any]) -> Settings:
        text_type = without_nulls(stored).table("text_config").get("model_type")
        return (Ministral3Family() if text_type == "ministral3" else MistralFamily()).read(stored)
