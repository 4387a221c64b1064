"""A GGUF file's RoPE keys and tables, as `config.json` would have them."""

import math
from typing import Any

from treadle.checkpoint.gguf.header import Header

_DIVISORS, _LONG, _SHORT = ROPE_TABLES = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)


def rope_settings(header: Header, rotated: int, head_dim: int) -> dict[str, Any]:
    def number(key: str, default: float) -> float:
        return header.own(f"rope.{key}", float, default)

    kind = header.own("rope.scaling.type", str, "linear")
    factor = number("scaling.factor", number("scale_linear", 0.0)) or 1.0
    magnitude = number("scaling.attn_factor", 1.0)
    trained = int(number("scaling.original_context_length", header.size("context_length")))
    plain: dict[str, Any] = {"rope_type": "default", "rope_theta": number("freq_base", 10_000.0)}
    if rotated < head_dim:  # the half keeps the product from being rounded down too far
        plain["partial_rotary_factor"] = (rotated + 0.5) / head_dim
    if _LONG in header.tensors:
        return plain | {
            "rope_type": "longrope",
            "original_max_position_embeddings": trained,
            "attention_factor": magnitude,
            "long_factor": _table(header, _LONG, rotated),
            "short_factor": _table(header, _SHORT, rotated),
        }
    if kind not in ("none", "linear", "yarn"):
        raise header.error(f"has the RoPE scaling {kind!r}, which is not supported")
    if kind == "yarn" and _DIVISORS not in header.tensors:
        growth = 0.1 * math.log(max(factor, 1))
        all_dims = max(number("scaling.yarn_log_multiplier", 0.0), 0)
        # As in llama.cpp, yarn_attn_factor is not read: it may hold a total or a multiplier.
        return plain | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            "attention_factor": magnitude * (1 + growth) / (1 + all_dims * growth),
            "beta_fast": number("scaling.yarn_beta_fast", 32.0),
            "beta_slow": number("scaling.yarn_beta_slow", 1.0),
            "truncate": header.own("rope.scaling.yarn_truncate", bool, True),
        }
    if kind == "yarn" or magnitude != 1:
        pair = "YaRN with rope_freqs" if kind == "yarn" else "a RoPE attn_factor without YaRN"
        raise header.error(f"has {pair}, which is not supported")
    factor = 1.0 if kind == "none" else factor
    if _DIVISORS in header.tensors:
        divisors = [factor * divisor for divisor in _table(header, _DIVISORS, rotated)]
        return plain | {"rope_type": "divided", "divisors": divisors}
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def _table(header: Header, name: str, rotated: int) -> list[float]:
    """What each frequency is divided by."""
    divisors = header.rope_tables.get(name, [])
    if len(divisors) != rotated // 2 or not all(0 < divisor < math.inf for divisor in divisors):
        raise header.error(f"is damaged: {name} must hold {rotated // 2} positive F32 values")
    return divisors
