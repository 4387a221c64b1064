"""The choice among the instruction sets that the kernels are built for."""

import os

from treadle.backends.cpu import _native
from treadle.errors import ConfigError

KERNELS_VARIABLE = "TREADLE_CPU_KERNELS"


def choose_kernels() -> str:
    """The fastest kernels that this CPU can run, unless the environment names others."""
    usable = _native.usable_kernels()
    name = os.environ.get(KERNELS_VARIABLE, "").strip().lower() or usable[0]
    if name not in usable:
        raise ConfigError(f"{KERNELS_VARIABLE} is {name!r}; this CPU can run {', '.join(usable)}")
    return name
