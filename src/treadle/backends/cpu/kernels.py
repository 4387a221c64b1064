"""The choice among the instruction sets that the kernels are built for."""

import logging
import os

from treadle.backends.cpu import _native
from treadle.errors import ConfigError

logger = logging.getLogger(__name__)

KERNELS_VARIABLE = "TREADLE_CPU_KERNELS"
BF16_KERNELS = ("amx", "avx512bf16")


def choose_kernels() -> str:
    """The fastest kernels that this CPU can run, unless the environment names others."""
    usable = _native.usable_kernels()
    name = os.environ.get(KERNELS_VARIABLE, "").strip().lower() or usable[0]
    if name not in usable:
        raise ConfigError(f"{KERNELS_VARIABLE} is {name!r}; this CPU can run {', '.join(usable)}")
    return name


def has_int16_products() -> bool:
    """Whether one instruction multiplies twice as many of those as floats."""
    return choose_kernels().startswith(("avx", "amx"))


def faster_flags(kernels: str) -> list[str]:
    """What beats fp32 arithmetic on these kernels."""
    return ["--quantization int8", *(["--dtype bfloat16"] if kernels in BF16_KERNELS else [])]


def warn_of_slow_kernels(kernels: str, precision: str | None) -> None:
    if reason := _native.kernels_warning():
        logger.warning("%s, so the %s kernels are used", reason, kernels)
    if precision == "bfloat16" and kernels not in BF16_KERNELS:
        logger.warning(
            "the %s kernels have no bf16 instruction, so --dtype bfloat16 is no faster", kernels
        )
