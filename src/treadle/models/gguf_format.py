"""How a family is kept in GGUF files. What is here is llama.cpp's usual way."""

import math
from collections import Counter
from typing import Any, ClassVar

from treadle.backends.interface import StoredTensor
from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.checkpoint.gguf.rope import ROPE_DIVISORS, rope_settings
from treadle.models.settings import Settings

# Modules by their names in a file, with those in a Hugging Face checkpoint. {} is an expert.
QKV = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
ATTENTION = QKV | {"attn_output": "self_attn.o_proj"}
MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
EXPERTS = {f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")}
EXPERTS |= {"ffn_gate_inp": "mlp.gate"}
_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}


class GgufFormat:
    name: ClassVar[str]  # the file's general.architecture
    includes: ClassVar[str] = ""  # other families whose files have that name
    model_type: ClassVar[str]  # these two are as in config.json
    architecture: ClassVar[str]
    weights: ClassVar[dict[str, str]] = ATTENTION | NORMS | MLP  # the modules of a layer
    biases: ClassVar[dict[str, str]] = {}  # those that may have a bias

    def settings(self, header: Header) -> dict[str, Any]:
        """What `config.json` would hold. Whatever is not supported is a `ModelError` here."""
        name, size = self.name, header.size
        is_causal = header.get(f"{name}.attention.causal", bool, True)
        if header.values.get(f"{name}.pooling_type") or not is_causal:
            raise header.error("is an embedding model, which is not supported")
        experts, tensors = self.expert_settings(header), self.tensors(header)
        hidden, heads = size("embedding_length"), size("attention.head_count")
        head_dim = size("attention.key_length", hidden // heads)
        for key in ("attention.value_length", "rope.dimension_count"):
            if size(key, head_dim) != head_dim:
                raise header.error(
                    f"has a {key} other than its heads' width, which is not supported"
                )
        biased = {key.split(".")[3] for key in tensors if key.endswith(".bias")}
        return experts | {
            "model_type": self.model_type,
            "architectures": [self.architecture],
            "vocab_size": tensors["model.embed_tokens.weight"].shape[0],
            "hidden_size": hidden,
            "intermediate_size": size("feed_forward_length"),
            "num_hidden_layers": size("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": size("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": size("context_length"),
            "rms_norm_eps": header.get(f"{name}.attention.layer_norm_rms_epsilon", float),
            "rope_parameters": rope_settings(header, head_dim),
            "attention_bias": "self_attn" in biased,
            "mlp_bias": "mlp" in biased,
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "dtype": _float_type(tensors),
        }

    def expert_settings(self, header: Header) -> dict[str, Any]:
        if header.get(f"{self.name}.expert_count", int, 0):
            raise header.error(f"is a {self.name} model with experts, which is not supported")
        return {}

    def tensors(self, header: Header) -> dict[str, TensorInfo]:
        """By Hugging Face names. One that would go unused means other maths, so it is an error."""
        names, optional = dict(_OUTER), {"output.weight"}
        for layer in range(min(header.get(f"{self.name}.block_count", int), len(header.tensors))):
            old, new = f"blk.{layer}.", f"model.layers.{layer}."
            names |= {f"{old}{a}.weight": f"{new}{b}.weight" for a, b in self.weights.items()}
            biases = {f"{old}{a}.bias": f"{new}{b}.bias" for a, b in self.biases.items()}
            names |= biases
            optional |= biases.keys()
        if left := header.tensors.keys() - names.keys() - {ROPE_DIVISORS}:
            raise header.error(
                f"has the tensor {min(left)!r}, which is not supported in {self.name}"
            )
        needed = (name for name in names if name not in optional)
        if missing := [name for name in needed if name not in header.tensors]:
            raise header.error(f"has no tensor {missing[0]}")
        return {new: header.tensors[old] for old, new in names.items() if old in header.tensors}

    def view(self, name: str, tensor: StoredTensor, raw: Settings) -> StoredTensor:
        """A tensor as a Hugging Face checkpoint holds it."""
        return tensor


def _float_type(tensors: dict[str, TensorInfo]) -> str:
    """That of most matrices. For blocks it is the one whose range suits every model."""
    counts: Counter[str] = Counter()
    for info in tensors.values():
        if len(info.shape) > 1:
            counts[info.dtype] += math.prod(info.shape[:-2])
    commonest = max(counts, key=counts.__getitem__, default="")
    return {"f16": "float16", "f32": "float32"}.get(commonest, "bfloat16")
