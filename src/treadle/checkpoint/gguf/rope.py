"""RoPE's settings as `config.json` has them, from a GGUF file's keys."""

import math
from typing import Any

from treadle.checkpoint.gguf.header import Header

ROPE_DIVISORS = "rope_freqs.weight"


def rope_settings(header: Header, head_dim: int) -> dict[str, Any]:
    architecture = header.architecture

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


def _divisors(header: Header, count: int) -> list[float]:
    """What each frequency is divided by. Such a scaling comes as a tensor."""
    divisors = header.rope_tables.get(ROPE_DIVISORS, [])
    if len(divisors) != count or not all(0 < divisor < math.inf for divisor in divisors):
        raise header.error(f"is damaged: {ROPE_DIVISORS} must hold {count} positive F32 values")
    return divisors
