"""Nomic's BERT: RoPE in place of learned positions, a gated MLP and no biases."""

from treadle.errors import ModelError
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import ModelConfig, Settings
from treadle.models.decoder import Layer
from treadle.models.encoder import PostNormLayer
from treadle.models.families.bert import TOKEN_TABLES, Bert, BertFamily, BertGguf
from treadle.models.families.gpt2 import Gpt2Family
from treadle.models.gguf_format import weights, with_biases
from treadle.models.weights import Weights

# Its publisher's own code has these switches. Each is here with the value that is implemented.
_FIXED = dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), 0)
_FIXED |= dict.fromkeys(("rotary_emb_interleaved", "use_rms_norm", "moe_every_n_layers"), 0)
_FIXED |= {"causal": 0, "parallel_block": 0, "rotary_emb_scale_base": 0, "rotary_emb_fraction": 1}


class NomicBert(Bert):
    prefixes = ("nomic_bert.", "bert.", "")
    layers_name = "encoder.layers"
    embedding_norm_name = "emb_ln"
    has_position_table = False

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        for key, value in _FIXED.items():
            if config.raw.get(key, value) != value:
                raise ModelError(f"{key}: {config.raw[key]!r} in config.json is not supported")
        super().check(config)

    def layer(self, weights: Weights) -> Layer:
        hidden, inner = self.config.hidden_size, weights.layer.mlp_size
        width = SelfAttention.widths(weights)[0]
        query, *key_and_value = weights.projection("attn.Wqkv", 3 * width).split(*[width] * 3)
        output = weights.projection("attn.out_proj", hidden, width)
        gate_and_up = [weights.projection(f"mlp.{name}", inner) for name in ("fc12", "fc11")]
        return PostNormLayer(
            SelfAttention(weights, query, key_and_value, output),
            weights.norm("norm1", bias=True),
            Mlp(weights, gate_and_up, weights.projection("mlp.fc2", hidden, inner)),
            weights.norm("norm2", bias=True),
        )


_LAYER = weights(attn_qkv="attn.Wqkv", attn_output="attn.out_proj")
_LAYER |= weights(ffn_up="mlp.fc11", ffn_gate="mlp.fc12", ffn_down="mlp.fc2")
_LAYER |= with_biases(weights(attn_output_norm="norm1", layer_output_norm="norm2"))


class _Gguf(BertGguf):
    outer = TOKEN_TABLES | with_biases(weights(token_embd_norm=NomicBert.embedding_norm_name))
    layers_name = NomicBert.layers_name


class NomicBertFamily(BertFamily):
    model_type, decoder = "nomic_bert", NomicBert
    defaults = BertFamily.defaults | {"vocab_size": 30528, "max_position_embeddings": 2048}
    defaults |= {"hidden_act": "silu", "rope_theta": 1000.0}
    spellings = BertFamily.spellings | Gpt2Family.spellings | {"rotary_emb_base": "rope_theta"}
    gguf = _Gguf("nomic-bert", architecture="NomicBertModel", layer=_LAYER)

    def complete(self, raw: Settings) -> None:
        if "activation_function" in raw:
            name = raw["activation_function"]
            raw["hidden_act"] = {"swiglu": "silu", "geglu": "gelu"}.get(
                str(name), f"ungated {name}"
            )
        if raw.get("rotary_scaling_factor"):  # past this, its RoPE would change with the length
            raw["max_position_embeddings"] = raw.size("max_trained_positions", 2048)
