"""Llama, and the models that share its layout."""

from treadle.backends.interface import Activations, Ops
from treadle.config.model_config import ModelConfig
from treadle.errors import ModelError
from treadle.models.rope import make_rope
from treadle.models.weights import Weights


class LlamaLayer:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.attention_norm = weights.vector("input_layernorm", hidden)
        self.mlp_norm = weights.vector("post_attention_layernorm", hidden)

        attention, bias = weights.under("self_attn"), config.raw.get("attention_bias", False)
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = attention.matrix(projections, hidden, bias=bias, sensitive=True)
        self.output = attention.matrix({"o_proj": hidden}, queries, bias=bias)

        mlp, bias = weights.under("mlp"), config.raw.get("mlp_bias", False)
        projections = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = mlp.matrix(projections, hidden, bias=bias, gated=True)
        self.down = mlp.matrix({"down_proj": hidden}, inner, bias=bias)


class Llama:
    @staticmethod
    def check(config: ModelConfig) -> None:
        if (activation := config.raw.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise ModelError(f"hidden_act {activation!r} is not supported, only 'silu'")
        make_rope(config)

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.rope = make_rope(config)
        vocabulary, hidden = config.vocab_size, config.hidden_size
        self.embeddings = weights.matrix({"model.embed_tokens": vocabulary}, hidden, sensitive=True)
        self.layers = [
            LlamaLayer(config, weights.under(f"model.layers.{index}"))
            for index in range(config.num_layers)
        ]
        self.norm = weights.vector("model.norm", hidden)
        self.head = self.embeddings
        if not config.tied_embeddings:
            self.head = weights.matrix({"lm_head": vocabulary}, hidden, sensitive=True)

    def forward(self, ops: Ops) -> Activations:
        config, eps = self.config, self.config.norm_eps
        x, residual = ops.embed(self.embeddings), None
        for index, layer in enumerate(self.layers):
            x, residual = ops.norm(x, residual, layer.attention_norm, eps)
            x = ops.linear(x, layer.qkv)
            x = ops.attention(x, index, config.num_heads, self.rope, config.head_dim**-0.5)
            if layer is self.layers[-1]:  # the other rows have now left all that they must
                x, residual = ops.take_rows(x), ops.take_rows(residual)
            x, residual = ops.norm(ops.linear(x, layer.output), residual, layer.mlp_norm, eps)
            x = ops.mlp(x, layer.gate_up, layer.down)
        return ops.norm(x, residual, self.norm, eps)[0]

    def logits(self, ops: Ops, hidden: Activations) -> Activations:
        return ops.linear(hidden, self.head)
