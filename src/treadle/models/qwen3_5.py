"""Qwen3.5, dense or with experts: gated DeltaNet layers between layers of gated attention."""

from treadle.backends.interface import Activations
from treadle.errors import ModelError
from treadle.models.blocks import GatedDeltaNet, MixtureOfExperts, Mlp, SelfAttention
from treadle.models.decoder import Block, Stream
from treadle.models.llama import Llama
from treadle.models.model_config import ModelConfig
from treadle.models.weights import Weights, activation_of


class Qwen3_5(Llama):
    norm_offset = 1.0

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if activation_of(config) != "silu":
            raise ModelError("the DeltaNet layers of Qwen3.5 run only with the hidden_act 'silu'")

    def mixer(self, weights: Weights) -> Block:
        if weights.layer.cache.kind == "recurrent":
            return GatedDeltaNet(weights.under("linear_attn"))
        return self._gated_attention(weights.under("self_attn"))

    def mlp(self, weights: Weights) -> Block:
        if weights.layer.experts:
            return _SharedAndRoutedExperts(weights.under("mlp"))
        return super().mlp(weights)

    def _gated_attention(self, weights: Weights) -> Block:
        bias, width = self.config.raw.get("attention_bias", False), weights.layer.cache.head_dim
        queries, keys = SelfAttention.widths(weights)
        # Each head's query is stored next to its gate.
        both = weights.projection("q_proj", 2 * queries, bias=bias)
        runs = [range(start, start + width) for start in range(0, 2 * queries, width)]
        return SelfAttention(
            weights,
            both.rows(*runs[::2]),
            [weights.projection(name, keys, bias=bias) for name in ("k_proj", "v_proj")],
            weights.projection("o_proj", self.config.hidden_size, queries, bias=bias),
            gate=both.rows(*runs[1::2]),
            query_norm=weights.norm("q_norm", width),
            key_norm=weights.norm("k_norm", width),
        )


class _SharedAndRoutedExperts:
    def __init__(self, weights: Weights) -> None:
        self._routed = MixtureOfExperts(weights, "gate", normalize=True)
        self._shared = Mlp.load(weights.under("shared_expert"))
        gate = weights.projection("shared_expert_gate", 1)
        self._shared_gate = weights.pack(gate, activation="sigmoid", min_bits=16)

    def __call__(self, stream: Stream, x: Activations) -> Activations:
        ops = stream.ops
        shared = ops.multiply(self._shared.share(ops, x), ops.linear(x, self._shared_gate))
        return ops.all_reduce(ops.add(self._routed.share(ops, x, x), shared))
