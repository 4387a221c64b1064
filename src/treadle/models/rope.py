"""The rotary frequencies that a model's settings ask for."""

import math
from collections.abc import Callable
from typing import Any

from treadle.backends.interface import Rope
from treadle.config.model_config import ModelConfig
from treadle.errors import ModelError

Settings = dict[str, Any]


def _llama3(frequency: float, settings: Settings) -> float:
    """Slow the low frequencies, keep the high ones and blend those between."""
    turns = settings["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = min(max((turns - low) / (high - low), 0), 1) if high > low else turns > high
    return float(frequency * (kept + (1 - kept) / settings["factor"]))


_SCALINGS: dict[str, Callable[[float, Settings], float]] = {
    "default": lambda frequency, _: frequency,
    "linear": lambda frequency, settings: frequency / settings["factor"],
    "llama3": _llama3,
}


def make_rope(config: ModelConfig) -> Rope:
    settings, kind = config.rope, config.rope["rope_type"]
    if kind not in _SCALINGS:
        raise ModelError(f"the RoPE type {kind!r} is not supported, only {', '.join(_SCALINGS)}")
    try:
        width = int(config.head_dim * settings["partial_rotary_factor"])
        plain = [settings["rope_theta"] ** (-2 * pair / width) for pair in range(width // 2)]
        return Rope(tuple(float(_SCALINGS[kind](frequency, settings)) for frequency in plain))
    except KeyError as error:
        raise ModelError(f"the RoPE settings in config.json lack {error}") from None
    except (TypeError, ArithmeticError):
        raise ModelError(f"the RoPE settings in config.json are not valid: {settings}") from None
