"""Phi-3 and Phi-4: Llama, with its projections stored fused."""

from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import Settings
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama
from treadle.models.family import Family, shape
from treadle.models.weights import Weights


class Phi3(Llama):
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


class Phi3Family(Family):
    model_type, decoder = "phi3", Phi3
    defaults = shape(vocab=32064, hidden=3072, mlp=8192, layers=32, heads=32, context=4096)
    defaults |= {"original_max_position_embeddings": 4096}
    defaults |= {"rms_norm_eps": 1e-5, "eos_token_id": 32000}

    def complete(self, raw: Settings) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            rope = raw.table(key)
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's early names
                raw[key] = rope | {"rope_type": "longrope"}
