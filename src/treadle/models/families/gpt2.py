"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

from typing import ClassVar

from treadle.backends.interface import Activations, Norm, Ops
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import Settings
from treadle.models.decoder import Decoder, Layer, PreNormLayer
from treadle.models.family import Family, shape
from treadle.models.gguf_format import GgufFormat, biases, weights
from treadle.models.weights import Projection, Weights


class Gpt2(Decoder):
    table_name = "wte"
    layers_name = "h"
    sized_by_layer_shape = True

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        if self.shard.is_first_stage:
            positions = self.weights.projection("wpe", self.config.max_context_length)
            self._positions = weights.pack(Projection(positions.weight), min_bits=16)

    def layer(self, weights: Weights) -> Layer:
        def projection(module: str, outputs: int, inputs: int) -> Projection:
            return weights.projection(module, outputs, inputs, bias=True, transposed=not raw.gguf)

        hidden, inner, raw = self.config.hidden_size, weights.layer.mlp_size, self.config.raw
        scale = self.config.head_dim**-0.5 if raw.get("scale_attn_weights", True) else 1.0
        if raw.get("scale_attn_by_inverse_layer_idx"):
            scale /= weights.index + 1
        query, *key_and_value = projection("attn.c_attn", 3 * hidden, hidden).split(*[hidden] * 3)
        output = projection("attn.c_proj", hidden, hidden)
        up, down = projection("mlp.c_fc", inner, hidden), projection("mlp.c_proj", hidden, inner)
        return PreNormLayer(
            weights.norm("ln_1", bias=True),
            SelfAttention(weights, query, key_and_value, output, rope=False, scale=scale),
            weights.norm("ln_2", bias=True),
            Mlp(weights, [up], down),
        )

    def final_norm(self, weights: Weights) -> Norm:
        return weights.norm("ln_f", bias=True)

    def embed(self, ops: Ops) -> Activations:
        return ops.add(self.table(ops), ops.embed_positions(self._positions))


_NORM = weights(output_norm="transformer.ln_f")
_LAYER = weights(attn_norm="ln_1", attn_qkv="attn.c_attn", attn_output="attn.c_proj")
_LAYER |= weights(ffn_norm="ln_2", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj")


class _Gguf(GgufFormat):
    outer = weights(token_embd="transformer.wte", position_embd="transformer.wpe", output="lm_head")
    outer |= _NORM | biases(_NORM)
    layers_name = "transformer.h"
    spellings: ClassVar = {"attention.layer_norm_epsilon": "attention.layer_norm_rms_epsilon"}


class Gpt2Family(Family):
    model_type, decoder = "gpt2", Gpt2
    defaults = shape(vocab=50257, hidden=768, mlp=None, layers=12, heads=12, context=1024)
    defaults |= {"rms_norm_eps": 1e-5, "hidden_act": "gelu_new"}
    defaults |= {"tie_word_embeddings": True, "eos_token_id": 50256}
    spellings: ClassVar = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    }
    gguf = _Gguf("gpt2", architecture="GPT2LMHeadModel", layer=_LAYER | biases(_LAYER))

    def complete(self, raw: Settings) -> None:
        raw.setdefault("intermediate_size", 4 * raw.size("hidden_size"))
