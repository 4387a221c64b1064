"""BERT: learned positions and token types, and a layer norm after each sum."""

from typing import Any, ClassVar

from treadle.backends.interface import Activation, Activations, Ops, PoolingMode
from treadle.checkpoint.gguf.header import Header
from treadle.errors import ModelError
from treadle.models.blocks import Mlp, SelfAttention
from treadle.models.config import Dense, ModelConfig, Settings
from treadle.models.decoder import Layer
from treadle.models.encoder import (
    Encoder,
    EncoderFamily,
    EncoderGguf,
    PostNormLayer,
    two_layer_classifier,
)
from treadle.models.family import shape
from treadle.models.gguf_format import GgufFormat, weights, with_biases
from treadle.models.gguf_pooling import INNER_HEAD, OUTER_HEAD, rows_of
from treadle.models.weights import Projection, Weights


class Bert(Encoder):
    prefixes: ClassVar[tuple[str, ...]] = ("bert.", "")
    table_name = "embeddings.word_embeddings"
    layers_name = "encoder.layer"
    # Relatives differ mostly in these names.
    attention_names: ClassVar = ("self.query", "self.key", "self.value", "output.dense")
    mlp_names: ClassVar = ("intermediate.dense", "output.dense")
    norm_names: ClassVar = ("attention.output.LayerNorm", "output.LayerNorm")
    embedding_norm_name: ClassVar = "embeddings.LayerNorm"
    has_position_table: ClassVar = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        kind = config.raw.get("position_embedding_type", "absolute")
        if cls.has_position_table and kind != "absolute":
            raise ModelError(f"position_embedding_type {kind!r} is not supported, only absolute")

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        if not self.shard.is_first_stage:
            return
        raw = self.config.raw
        self._padding_id = raw.size("padding_position", -1, least=-1)
        positions = self.has_position_table * (
            raw["max_position_embeddings"] + self._padding_id + 1
        )
        self._positions = self._table("position", positions)
        self._types = self._table("token_type", raw.size("type_vocab_size", 0, least=0))
        self._embedding_norm = self.weights.norm(self.embedding_norm_name, bias=True)

    def layer(self, weights: Weights) -> Layer:
        hidden, inner = self.config.hidden_size, weights.layer.mlp_size
        query, key, value, output = (
            weights.projection(f"attention.{name}", hidden, bias=True)
            for name in self.attention_names
        )
        up = weights.projection(self.mlp_names[0], inner, bias=True)
        down = weights.projection(self.mlp_names[1], hidden, inner, bias=True)
        options = self.attention_options(weights)
        return PostNormLayer(
            SelfAttention(weights, query, [key, value], output, rope=False, **options),
            weights.norm(self.norm_names[0], bias=True),
            Mlp(weights, [up], down),
            weights.norm(self.norm_names[1], bias=True),
        )

    def attention_options(self, weights: Weights) -> dict[str, Any]:
        return {}

    def embed(self, ops: Ops) -> Activations:
        x = self.table(ops)
        if self._types is not None:
            x = ops.add(x, ops.embed_types(self._types))
        if self._positions is not None:
            x = ops.add(x, ops.embed_positions(self._positions, self._padding_id))
        return ops.norm(x, None, self._embedding_norm)[0]

    def _table(self, name: str, rows: int) -> Any:
        if not rows:
            return None
        stored = self.weights.projection(f"embeddings.{name}_embeddings", rows)
        return self.weights.pack(Projection(stored.weight), min_bits=16)


TOKEN_TABLES = weights(token_embd=Bert.table_name, token_types="embeddings.token_type_embeddings")
_ATTENTION = zip(("q", "k", "v", "output"), Bert.attention_names, strict=True)
_LAYER = weights(**{f"attn_{own}": f"attention.{usual}" for own, usual in _ATTENTION})
_LAYER |= weights(ffn_up=Bert.mlp_names[0], ffn_down=Bert.mlp_names[1])
_LAYER |= weights(attn_output_norm=Bert.norm_names[0], layer_output_norm=Bert.norm_names[1])


class BertGguf(EncoderGguf):
    """The converter gives its relatives these names too, and starts all positions at row 0."""

    outer = TOKEN_TABLES | weights(position_embd="embeddings.position_embeddings")
    outer |= with_biases(weights(token_embd_norm=Bert.embedding_norm_name))
    outer |= with_biases({name: name for name in (INNER_HEAD, OUTER_HEAD)})
    layers_name = Bert.layers_name

    def settings(self, header: Header) -> dict[str, Any]:
        types = header.tensors.get("token_types.weight")
        return super().settings(header) | {"type_vocab_size": rows_of(types) if types else 0}


class BertFamily(EncoderFamily):
    model_type, decoder = "bert", Bert
    defaults = shape(vocab=30522, hidden=768, mlp=3072, layers=12, heads=12, context=512)
    defaults |= {"rms_norm_eps": 1e-12, "hidden_act": "gelu", "type_vocab_size": 2}
    spellings: ClassVar = {"layer_norm_eps": "rms_norm_eps"}
    gguf: ClassVar[GgufFormat | None] = BertGguf(
        "bert", architecture="BertModel", layer=with_biases(_LAYER)
    )

    def classifier(self, raw: Settings, labels: int) -> tuple[PoolingMode, tuple[Dense, ...]]:
        if raw.gguf:
            return _stored_classifier(raw, raw.gguf, labels)
        pooler = f"{self.decoder.prefixes[0]}pooler.dense"
        return two_layer_classifier(raw, pooler, "tanh", "classifier", labels)


def _stored_classifier(
    raw: Settings, header: Header, labels: int
) -> tuple[PoolingMode, tuple[Dense, ...]]:
    """The converter drops BERT's own pooler, which leaves such a file one layer."""
    *inner, outer = (
        name.removesuffix(".weight") for name in (INNER_HEAD, OUTER_HEAD) if name in header.tensors
    )
    if not inner:
        return "cls", (Dense(outer, raw.size("hidden_size"), labels),)
    # No file names the activation. The one relative that has no token types uses ReLU.
    activation: Activation = "tanh" if raw["type_vocab_size"] else "relu"
    return two_layer_classifier(raw, inner[0], activation, outer, labels)
