"""Phi-3 and Phi-4: Llama, with its projections stored fused."""

from typing import Any

from treadle.checkpoint.gguf.header import Header
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import Settings
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama
from treadle.models.family import Family, shape
from treadle.models.gguf_format import NORMS, GgufFormat, weights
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


_LAYER = NORMS | weights(attn_qkv="self_attn.qkv_proj", attn_output="self_attn.o_proj")
_LAYER |= weights(ffn_up="mlp.gate_up_proj", ffn_down="mlp.down_proj")


class _Gguf(GgufFormat):
    rotates_whole_heads = False

    def settings(self, header: Header) -> dict[str, Any]:
        trained = header.size("rope.scaling.original_context_length", header.size("context_length"))
        window = header.own("attention.sliding_window", int, 0) or None
        own = {"original_max_position_embeddings": trained, "sliding_window": window}
        return super().settings(header) | own


class Phi3Family(Family):
    model_type, decoder = "phi3", Phi3
    defaults = shape(vocab=32064, hidden=3072, mlp=8192, layers=32, heads=32, context=4096)
    defaults |= {"original_max_position_embeddings": 4096}
    defaults |= {"rms_norm_eps": 1e-5, "eos_token_id": 32000}
    gguf = _Gguf("phi3", architecture="Phi3ForCausalLM", layer=_LAYER)

    def complete(self, raw: Settings) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            rope = raw.table(key)
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's early names
                raw[key] = rope | {"rope_type": "longrope"}
