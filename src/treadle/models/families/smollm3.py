"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from treadle.errors import ModelError
from treadle.models.blocks import SelfAttention
from treadle.models.config import FULL, SLIDING, Settings
from treadle.models.decoder import Block
from treadle.models.families.llama import LLAMA_LAYER, Llama, PairedGguf
from treadle.models.family import Family, shape
from treadle.models.weights import Weights


class SmolLm3(Llama):
    def mixer(self, weights: Weights) -> Block:
        raw = self.config.raw
        bias, has_rope = raw.get("attention_bias", False), raw["no_rope_layers"][weights.index]
        return SelfAttention.load(weights.under("self_attn"), bias=bias, rope=bool(has_rope))


class SmolLm3Family(Family):
    model_type, decoder = "smollm3", SmolLm3
    defaults = shape(vocab=128256, hidden=2048, mlp=11008, layers=36, heads=16, context=32768)
    defaults |= {"num_key_value_heads": 4, "rope_theta": 2e6, "use_sliding_window": False}
    defaults |= {"tie_word_embeddings": True, "eos_token_id": 128001}
    gguf = PairedGguf("smollm3", architecture="SmolLM3ForCausalLM", layer=LLAMA_LAYER)

    def complete(self, raw: Settings) -> None:
        """Despite its name, `no_rope_layers` has 1 for a layer with RoPE."""
        count, interval = raw.size("num_hidden_layers"), raw.size("no_rope_layer_interval", 4)
        raw.setdefault("no_rope_layers", [(index + 1) % interval for index in range(count)])
        if len(ropes := raw.sequence("no_rope_layers")) < count:
            raise ModelError(f"no_rope_layers in config.json names {len(ropes)} of {count} layers")
        without_rope = SLIDING if "sliding_window" in raw else FULL
        raw.setdefault("layer_types", [FULL if has_rope else without_rope for has_rope in ropes])
