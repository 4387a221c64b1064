"""Gemma 3 and Gemma 4: window and full attention, and a norm on both sides of each block."""

from dataclasses import dataclass, replace

from treadle.backends.interface import Activations, Norm, Ops
from treadle.checkpoint.tensors import take_columns
from treadle.errors import ModelError
from treadle.models.blocks import MixtureOfExperts, Mlp, SelfAttention
from treadle.models.decoder import Block, Decoder, Layer, PreNormLayer, Stream, Table
from treadle.models.model_config import ModelConfig
from treadle.models.weights import Weights, activation_of


@dataclass(frozen=True)
class _ThenNorm:
    block: Block
    norm: Norm

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        return stream.ops.norm(self.block(stream, x), None, self.norm)[0]


class Gemma3(Decoder):
    norm_offset = 1.0

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        config.raw.number("final_logit_softcapping", 0)
        if config.raw.get("attn_logit_softcapping"):
            raise ModelError("attn_logit_softcapping is not supported")
        if config.raw.get("use_bidirectional_attention") in (True, "all"):
            raise ModelError("use_bidirectional_attention is not supported: it is for embeddings")

    def layer(self, weights: Weights) -> Layer:
        attention = self.attention(weights.under("self_attn"))
        return PreNormLayer(
            weights.norm("input_layernorm"),
            _ThenNorm(attention, weights.norm("post_attention_layernorm")),
            weights.norm("pre_feedforward_layernorm"),
            _ThenNorm(self.mlp(weights), weights.norm("post_feedforward_layernorm")),
        )

    def attention(self, weights: Weights) -> Block:
        raw = self.config.raw
        bias, scale = raw.get("attention_bias", False), raw.number("query_pre_attn_scalar") ** -0.5
        return SelfAttention.load(weights, bias=bias, qk_norm=True, scale=scale)

    def mlp(self, weights: Weights) -> Block:
        return Mlp.load(weights.under("mlp"))

    def embed(self, ops: Ops) -> Activations:
        return self.table(ops, self.config.hidden_size**0.5)

    def logits(self, ops: Ops, hidden: Activations) -> Activations:
        cap = self.config.raw.number("final_logit_softcapping", 0)
        logits = super().logits(ops, hidden)
        return ops.soft_cap(logits, cap) if cap else logits


class Gemma4(Gemma3):
    """It adds shared KV, an embedding for each layer, and experts beside the MLP."""

    norm_offset = 0.0

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        if size := self.config.layer_input_size:
            ids, own = self.config.raw.size("vocab_size_per_layer_input"), self._own_layers()
            shape = (ids, self.config.num_layers * size)
            stored = self.weights.tensor("embed_tokens_per_layer.weight", *shape)
            own_columns = take_columns(stored, range(own.start * size, own.stop * size))
            self._layer_table = Table(weights, own_columns)

    def start(self, ops: Ops) -> Stream:
        stream = super().start(ops)
        if size := self.config.layer_input_size:
            embedded = stream.read() if self.shard.is_first_stage else self.embed(ops)
            stream.side_inputs = [embedded, self._layer_table(ops, size**0.5)]
        return stream

    def layer(self, weights: Weights) -> Layer:
        blocks, (scale,) = super().layer(weights), weights.values("layer_scalar", 1)
        layer_input = None
        if self.config.layer_input_size:
            layer_input = _LayerInput(self.weights, weights, self._own_layers().start)

        def run(stream: Stream) -> None:
            blocks(stream)
            if layer_input:
                stream.add(layer_input(stream, stream.read()))
            stream.scale(scale)

        return run

    def attention(self, weights: Weights) -> Block:
        raw, layer, width = self.config.raw, weights.layer, weights.layer.cache.head_dim
        bias, (queries, keys) = raw.get("attention_bias", False), SelfAttention.widths(weights)
        has_keys = layer.cache.kind != "shared"
        values_are_keys = raw.get("attention_k_eq_v") and layer.layer_type == "full_attention"
        names = ("k_proj", "k_proj" if values_are_keys else "v_proj") if has_keys else ()
        unweighted = Norm(weights.vector([1.0] * width), self.config.norm_eps)
        return SelfAttention(
            weights,
            weights.projection("q_proj", queries, bias=bias),
            [weights.projection(name, keys, bias=bias) for name in names],
            weights.projection("o_proj", self.config.hidden_size, queries, bias=bias),
            scale=1.0,
            query_norm=weights.norm("q_norm", width),
            key_norm=weights.norm("k_norm", width) if has_keys else None,
            value_norm=unweighted if has_keys else None,
        )

    def mlp(self, weights: Weights) -> Block:
        mlp = super().mlp(weights)
        return _WithExperts(weights, mlp) if weights.layer.experts else mlp

    def _own_layers(self) -> range:
        return self.shard.layers(self.config)


class _WithExperts:
    def __init__(self, weights: Weights, mlp: Block) -> None:
        hidden = weights.config.hidden_size
        self._mlp = _ThenNorm(mlp, weights.norm("post_feedforward_layernorm_1"))
        router_weight = (value / hidden**0.5 for value in weights.values("router.scale", hidden))
        self._router_norm = Norm(weights.vector(router_weight), weights.config.norm_eps)
        scales = weights.vector(weights.values("router.per_expert_scale", weights.layer.experts))
        self._experts = MixtureOfExperts(weights, "router.proj", normalize=True, scales=scales)
        self._input_norm = weights.norm("pre_feedforward_layernorm_2")
        self._output_norm = weights.norm("post_feedforward_layernorm_2")

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops = stream.ops
        own = self._experts.share(
            ops, stream.read(self._input_norm), stream.read(self._router_norm)
        )
        routed = ops.norm(ops.all_reduce(own), None, self._output_norm)[0]
        return ops.add(self._mlp(stream, x), routed)


class _LayerInput:
    """Gates the stream by a mix of the token's embedding and its embedding for this layer."""

    def __init__(self, model: Weights, weights: Weights, first_layer: int) -> None:
        config, size, hidden = model.config, model.config.layer_input_size, model.config.hidden_size
        self._columns = ((weights.index - first_layer) * size, size)
        for_all = model.projection("per_layer_model_projection", config.num_layers * size)
        own_rows = range(weights.index * size, (weights.index + 1) * size)
        self._from_embedding = model.pack(for_all.rows(own_rows), min_bits=8)
        # The larger eps stands for a division of the norm's input by sqrt(hidden).
        norm = model.norm("per_layer_projection_norm", size)
        self._embedding_norm = replace(norm, eps=norm.eps * hidden)
        gate = weights.projection("per_layer_input_gate", size)
        self._gate = weights.pack(gate, activation=activation_of(config), min_bits=8)
        output = weights.projection("per_layer_projection", hidden, size)
        self._output = weights.pack(output, min_bits=8)
        self._output_norm = weights.norm("post_per_layer_input_norm")

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops, (embedded, for_all_layers) = stream.ops, stream.side_inputs
        projected = ops.linear(stream.narrow(embedded), self._from_embedding)
        looked_up = stream.narrow(ops.columns(for_all_layers, *self._columns))
        mixed = ops.add(ops.norm(projected, None, self._embedding_norm)[0], looked_up, 0.5**0.5)
        x = ops.linear(ops.multiply(ops.linear(x, self._gate), mixed), self._output)
        return ops.norm(x, None, self._output_norm)[0]
