"""ModernBERT: norms before each block, RoPE, a gated MLP, and a window in two layers of three."""

from dataclasses import replace
from typing import Any, ClassVar

from treadle.backends.interface import Activations, Norm, Ops, PoolingMode
from treadle.checkpoint.gguf.header import Header
from treadle.errors import ModelError
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import FULL, SLIDING, Dense, Settings
from treadle.models.decoder import Layer, PreNormLayer, RowOp
from treadle.models.encoder import Encoder, EncoderFamily, EncoderGguf
from treadle.models.family import shape
from treadle.models.gguf_format import weights, with_biases
from treadle.models.gguf_pooling import pooling_mode
from treadle.models.weights import Weights, activation_named

_INNER_HEAD = "head.dense"


def _layer_norm(weights: Weights, module: str) -> Norm:
    if weights.config.raw.get("norm_bias"):
        return weights.norm(module, bias=True)
    return replace(weights.norm(module), bias=weights.vector([0.0] * weights.config.hidden_size))


class ModernBert(Encoder):
    prefixes = ("model.", "")
    table_name = "embeddings.tok_embeddings"
    sized_by_layer_shape = False  # the first layer has one norm less

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        if self.shard.is_first_stage:
            self._embedding_norm = _layer_norm(self.weights, "embeddings.norm")

    def layer(self, weights: Weights) -> Layer:
        raw, hidden, inner = self.config.raw, self.config.hidden_size, weights.layer.mlp_size
        bias, mlp_bias = bool(raw.get("attention_bias")), bool(raw.get("mlp_bias"))
        query, *rest = weights.projection("attn.Wqkv", 3 * hidden, bias=bias).split(*[hidden] * 3)
        inputs = weights.projection("mlp.Wi", 2 * inner, bias=mlp_bias).split(inner, inner)
        return PreNormLayer(
            _layer_norm(weights, "attn_norm") if weights.index else None,
            SelfAttention(weights, query, rest, weights.projection("attn.Wo", hidden, bias=bias)),
            _layer_norm(weights, "mlp_norm"),
            Mlp(weights, inputs, weights.projection("mlp.Wo", hidden, inner, bias=mlp_bias)),
        )

    def embed(self, ops: Ops) -> Activations:
        return ops.norm(self.table(ops), None, self._embedding_norm)[0]

    def final_norm(self, weights: Weights) -> Norm:
        return _layer_norm(weights, "final_norm")

    def dense(self, weights: Weights, dense: Dense) -> RowOp:
        apply = super().dense(weights, dense)
        if dense.module != _INNER_HEAD:
            return apply
        norm = _layer_norm(weights, "head.norm")
        return lambda ops, x: ops.norm(apply(ops, x), None, norm)[0]


_LAYER = weights(attn_norm="attn_norm", attn_qkv="attn.Wqkv", attn_output="attn.Wo")
_LAYER |= weights(ffn_norm="mlp_norm", ffn_up="mlp.Wi", ffn_down="mlp.Wo")
_OUTER = weights(token_embd_norm="embeddings.norm", output_norm="final_norm", cls=_INNER_HEAD)
_OUTER |= weights(**{"cls.norm": "head.norm", "cls.output": "classifier"})
_BIASES = {
    "norm_bias": "output_norm",
    "attention_bias": "blk.0.attn_qkv",
    "mlp_bias": "blk.0.ffn_up",
    "classifier_bias": "cls",
}


class _Gguf(EncoderGguf):
    outer = weights(token_embd=ModernBert.table_name) | with_biases(_OUTER)
    layers_name = ModernBert.layers_name

    def settings(self, header: Header) -> dict[str, Any]:
        found, window = super().settings(header), header.own("attention.sliding_window", int, 0)
        every = header.size("attention.sliding_window_pattern", 3)
        return found | {
            **{key: f"{module}.bias" in header.tensors for key, module in _BIASES.items()},
            "hidden_act": header.own("hidden_activation", str, "gelu"),
            "sliding_window": window or None,
            "global_attn_every_n_layers": every if window else 1,
            "rope_parameters": {FULL: found["rope_parameters"]},
            "local_rope_theta": header.own("rope.freq_base_swa", float, 1e4),
            # Files from before this key are taken to use the mean, as in llama.cpp.
            "classifier_pooling": pooling_mode(header, "classifier.pooling_type") or "mean",
            "classifier_activation": header.own("classifier.activation", str, "gelu"),
        }


class ModernBertFamily(EncoderFamily):
    model_type, decoder = "modernbert", ModernBert
    defaults = shape(vocab=50368, hidden=768, mlp=1152, layers=22, heads=12, context=8192)
    defaults |= {"rms_norm_eps": 1e-5, "hidden_act": "gelu", "sliding_window": 128}
    spellings: ClassVar = {
        "norm_eps": "rms_norm_eps",
        "hidden_activation": "hidden_act",
        "local_attention": "sliding_window",
    }
    gguf = _Gguf("modern-bert", architecture="ModernBertModel", layer=with_biases(_LAYER))

    def complete(self, raw: Settings) -> None:
        every, count = raw.size("global_attn_every_n_layers", 3), raw.size("num_hidden_layers")
        raw.setdefault("layer_types", [SLIDING if n % every else FULL for n in range(count)])
        ropes, scaling = raw.table("rope_parameters"), raw.table("rope_scaling")
        thetas = {
            FULL: raw.get("global_rope_theta", 160e3),
            SLIDING: raw.get("local_rope_theta", 1e4),
        }
        raw["rope_parameters"] = {
            kind: {"rope_theta": theta} | ropes.table(kind) | scaling
            for kind, theta in thetas.items()
        }
        raw.pop("rope_scaling", None)

    def classifier(self, raw: Settings, labels: int) -> tuple[PoolingMode, tuple[Dense, ...]]:
        hidden, mode = raw.size("hidden_size"), raw.get("classifier_pooling", "cls")
        if mode not in ("cls", "mean"):
            raise ModelError(f"classifier_pooling in config.json must be cls or mean, not {mode!r}")
        activation = activation_named(raw, "classifier_activation", "gelu")
        inner = Dense(_INNER_HEAD, hidden, hidden, bool(raw.get("classifier_bias")), activation)
        return mode, (inner, Dense("classifier", hidden, labels))
