"""`config.json` and `generation_config.json`, from a GGUF file's keys."""

import math
import struct
from collections import Counter
from typing import Any

from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.checkpoint.gguf.layout import ROPE_DIVISORS, packed_bytes

# Mistral's files call themselves llama.
_FAMILIES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


def architecture_of(header: Header) -> str:
    name = header.get("general.architecture", str)
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.error(f"is not a language model: its type is {kind!r}")
    if name not in _FAMILIES:
        raise header.error(
            f"has the architecture {name!r}, which is not supported in GGUF files; "
            f"only {', '.join(_FAMILIES)} are (llama includes Mistral)"
        )
    if header.values.get(f"{name}.pooling_type") or not header.get(
        f"{name}.attention.causal", bool, True
    ):
        raise header.error("is an embedding model, which is not supported")
    if header.get(f"{name}.expert_count", int, 0) and name != "qwen3moe":
        raise header.error(f"is a {name} model with experts, which is not supported")
    return name


def model_settings(header: Header, tensors: dict[str, TensorInfo]) -> dict[str, Any]:
    name = architecture_of(header)

    def size(key: str, default: int | None = None) -> int:
        if (value := header.get(f"{name}.{key}", int, default)) < 1:
            raise header.error(f"is damaged: {name}.{key} is {value}")
        return value

    hidden, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if size(key, head_dim) != head_dim:
            raise header.error(f"has a {key} other than its heads' width, which is not supported")
    biased = {key.split(".")[3] for key in tensors if key.endswith(".bias")}
    settings = {
        "model_type": _FAMILIES[name][0],
        "architectures": [_FAMILIES[name][1]],
        "vocab_size": tensors["model.embed_tokens.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": header.get(f"{name}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(header, name, head_dim),
        "attention_bias": "self_attn" in biased,
        "mlp_bias": "mlp" in biased,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "dtype": _float_type(tensors),
        "gguf_weight_bytes": packed_bytes(tensors),
    }
    if name == "qwen3moe":
        settings["num_experts"] = size("expert_count")
        settings["num_experts_per_tok"] = size("expert_used_count")
        settings["moe_intermediate_size"] = size("expert_feed_forward_length")
        settings["norm_topk_prob"] = True
    return settings


def sampling_settings(header: Header) -> dict[str, Any]:
    return {
        name: header.get(f"general.sampling.{key}", kind)
        for key, (name, kind) in _SAMPLING.items()
        if f"general.sampling.{key}" in header.values
    }


def _float_type(tensors: dict[str, TensorInfo]) -> str:
    """That of most matrices. For blocks it is the one whose range suits every model."""
    counts = Counter(info.dtype for info in tensors.values() if len(info.shape) == 2)
    commonest = max(counts, key=counts.__getitem__, default="")
    return {"f16": "float16", "f32": "float32"}.get(commonest, "bfloat16")


def _rope(header: Header, architecture: str, head_dim: int) -> dict[str, Any]:
    def number(key: str, default: float) -> float:
        return header.get(f"{architecture}.rope.{key}", float, default)

    kind = header.get(f"{architecture}.rope.scaling.type", str, "linear")
    factor = number("scaling.factor", number("scale_linear", 0.0)) or 1.0
    magnitude = number("scaling.attn_factor", 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise header.error(f"has the RoPE scaling {kind!r}, which is not supported")
    plain = {"rope_type": "default", "rope_theta": number("freq_base", 10_000.0)}
    if kind == "yarn" and ROPE_DIVISORS not in header.tensors:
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
    if ROPE_DIVISORS in header.tensors:
        divisors = [factor * divisor for divisor in _divisors(header, head_dim // 2)]
        return plain | {"rope_type": "divided", "divisors": divisors}
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def _divisors(header: Header, count: int) -> tuple[float, ...]:
    """Llama 3's scaling comes as a tensor: what each frequency is divided by."""
    info = header.tensors[ROPE_DIVISORS]
    data = header.parts[info.part].read(info.offset, 4 * count) if info.shape == (count,) else b""
    if info.dtype == "f32" and len(data) == 4 * count:
        divisors = struct.unpack(f"<{count}f", data)
        if all(0 < divisor < math.inf for divisor in divisors):
            return divisors
    raise header.error(f"is damaged: {ROPE_DIVISORS} must hold {count} positive F32 values")
