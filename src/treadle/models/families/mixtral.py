"""Mixtral: Mistral with experts. Its GGUF files call themselves llama."""

from typing import ClassVar

from treadle.models.blocks import MixtureOfExperts
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama, PairedGguf
from treadle.models.family import Family, shape
from treadle.models.gguf_format import ATTENTION, EXPERTS, NORMS
from treadle.models.weights import Weights


class _NumberedExperts(MixtureOfExperts):
    names = ("w1", "w3", "w2")


class Mixtral(Llama):
    def mlp(self, weights: Weights) -> Block:
        if "mlp.gate.weight" in weights:  # as transformers 5 holds it
            return MixtureOfExperts(weights.under("mlp"), "gate", normalize=True)
        return _NumberedExperts(weights.under("block_sparse_moe"), "gate", normalize=True)


class MixtralFamily(Family):
    model_type, decoder = "mixtral", Mixtral
    defaults = shape(vocab=32000, hidden=4096, mlp=14336, layers=32, heads=32, context=131072)
    defaults |= {"num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2}
    defaults |= {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "eos_token_id": 2}
    spellings: ClassVar = {"num_local_experts": "num_experts"}
    gguf = PairedGguf("llama", architecture="MixtralForCausalLM", layer=NORMS | ATTENTION | EXPERTS)
