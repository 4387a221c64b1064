"""How a family is kept in GGUF files. What is here is llama.cpp's usual way."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from treadle.backends.interface import StoredTensor
from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.models.config import Settings

# Modules by their names in a file, with those in a Hugging Face checkpoint. {} is an expert.
QKV = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
ATTENTION = QKV | {"attn_output": "self_attn.o_proj"}
MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
EXPERTS = {f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")}
EXPERTS |= {"ffn_gate_inp": "mlp.gate"}
_ROPE_DIVISORS = "rope_freqs.weight"
_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}


@dataclass(frozen=True)
class GgufFormat:
    name: str  # the file's general.architecture
    model_type: str  # these two are as in config.json
    architecture: str
    weights: dict[str, str]  # the modules of a layer
    biases: dict[str, str]  # those that may have a bias
    implied: dict[str, Any] = field(default_factory=dict)  # settings that no file states
    includes: str = ""  # other families whose files have that name
    # Gives the tensor of a name as a Hugging Face checkpoint holds it.
    view: Callable[[Settings, str, StoredTensor], StoredTensor] = lambda raw, name, tensor: tensor

    def settings(self, header: Header) -> dict[str, Any]:
        """What `config.json` would hold. Whatever is not supported is a `ModelError` here."""
        name, size = self.name, header.size
        is_causal = header.get(f"{name}.attention.causal", bool, True)
        if header.values.get(f"{name}.pooling_type") or not is_causal:
            raise header.error("is an embedding model, which is not supported")
        experts, tensors = self._expert_settings(header), self.tensors(header)
        hidden, heads = size("embedding_length"), size("attention.head_count")
        head_dim = size("attention.key_length", hidden // heads)
        for key in ("attention.value_length", "rope.dimension_count"):
            if size(key, head_dim) != head_dim:
                raise header.error(
                    f"has a {key} other than its heads' width, which is not supported"
                )
        biased = {key.split(".")[3] for key in tensors if key.endswith(".bias")}
        return {
            **self.implied,
            **experts,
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
            "rope_parameters": _rope_settings(header, head_dim),
            "attention_bias": "self_attn" in biased,
            "mlp_bias": "mlp" in biased,
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "dtype": _float_type(tensors),
        }

    def _expert_settings(self, header: Header) -> dict[str, Any]:
        if EXPERTS.keys() <= self.weights.keys():
            return {
                "num_experts": header.size("expert_count"),
                "num_experts_per_tok": header.size("expert_used_count"),
                "moe_intermediate_size": header.size("expert_feed_forward_length"),
            }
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
        if left := header.tensors.keys() - names.keys() - {_ROPE_DIVISORS}:
            raise header.error(
                f"has the tensor {min(left)!r}, which is not supported in {self.name}"
            )
        needed = (name for name in names if name not in optional)
        if missing := [name for name in needed if name not in header.tensors]:
            raise header.error(f"has no tensor {missing[0]}")
        return {new: header.tensors[old] for old, new in names.items() if old in header.tensors}


def _rope_settings(header: Header, head_dim: int) -> dict[str, Any]:
    architecture = header.architecture

    def number(key: str, default: float) -> float:
        return header.get(f"{architecture}.rope.{key}", float, default)

    kind = header.get(f"{architecture}.rope.scaling.type", str, "linear")
    factor = number("scaling.factor", number("scale_linear", 0.0)) or 1.0
    magnitude = number("scaling.attn_factor", 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise header.error(f"has the RoPE scaling {kind!r}, which is not supported")
    plain = {"rope_type": "default", "rope_theta": number("freq_base", 10_000.0)}
    if kind == "yarn" and _ROPE_DIVISORS not in header.tensors:
        longest = header.get(f"{architecture}.context_length", int)
        # As in llama.cpp, yarn_attn_factor is not read: it may hold a total or a multiplier.
        return plain | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": int(
                number("scaling.original_context_length", longest)
            ),
            "attention_factor": magnitude * (1 + 0.1 * math.log(max(factor, 1))),
            "beta_fast": number("scaling.yarn_beta_fast", 32.0),
            "beta_slow": number("scaling.yarn_beta_slow", 1.0),
        }
    if kind == "yarn" or magnitude != 1:
        pair = "YaRN with rope_freqs" if kind == "yarn" else "a RoPE attn_factor without YaRN"
        raise header.error(f"has {pair}, which is not supported")
    factor = 1.0 if kind == "none" else factor
    if _ROPE_DIVISORS in header.tensors:
        divisors = [factor * divisor for divisor in _divisors(header, head_dim // 2)]
        return plain | {"rope_type": "divided", "divisors": divisors}
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def _divisors(header: Header, count: int) -> list[float]:
    """What each frequency is divided by. Such a scaling comes as a tensor."""
    divisors = header.rope_tables.get(_ROPE_DIVISORS, [])
    if len(divisors) != count or not all(0 < divisor < math.inf for divisor in divisors):
        raise header.error(f"is damaged: {_ROPE_DIVISORS} must hold {count} positive F32 values")
    return divisors


def _float_type(tensors: dict[str, TensorInfo]) -> str:
    """That of most matrices. For blocks it is the one whose range suits every model."""
    counts: Counter[str] = Counter()
    for info in tensors.values():
        if len(info.shape) > 1:
            counts[info.dtype] += math.prod(info.shape[:-2])
    commonest = max(counts, key=counts.__getitem__, default="")
    return {"f16": "float16", "f32": "float32"}.get(commonest, "bfloat16")
