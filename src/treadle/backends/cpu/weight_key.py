"""The key of packed weights: a digest of all that can change one of their bytes."""

import hashlib
import marshal
import os
import sys
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from treadle.backends.cpu import _native

_SAMPLES, _SAMPLE_BYTES = 32, 4096
_PACKING_MODULES = (_native.__name__, "treadle.backends.cpu.packer", "treadle.backends.formats")


def weight_key(cpu: _native.Cpu, recipes: Iterable[object]) -> str:
    """`recipes` are plain values and stored tensors. Only tensors from outside are read."""
    stamp = cache(file_stamp)

    def describe(value: Any) -> object:
        if isinstance(value, str | int | float | range | None):
            return value
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if isinstance(value, Path):
            return stamp(value)
        if type(value).__module__.startswith("treadle."):  # a tensor in a file, or a view of one
            kind: type = type(value)
            return code_of(kind), describe(list(vars(value).items()))
        sums = [(row, _native.checksum(cpu, data)) for row, data in value.slices()]
        return value.dtype, value.shape, sums

    everything = [*map(module_digest, _PACKING_MODULES), *map(describe, recipes)]
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


def file_stamp(path: Path) -> str:
    """Writing to a file changes its ctime, which no tool can set back."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        # A second write within one tick of the file system's clock would not, so let that pass.
        tick = 0.02 if stat.st_ctime_ns % 10**9 else 2.0
        time.sleep(min(max(stat.st_ctime + tick - time.time(), 0), tick))
        facts = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    # The samples are for file systems that keep no true times.
    return hashlib.sha256(repr((path.resolve(), facts, sampled(path))).encode()).hexdigest()[:32]


def sampled(path: Path) -> str:
    """A digest that tells other weights apart, and is the same for a copy."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
    return digest.hexdigest()


@cache
def code_of(kind: type, *, outside_too: bool = False) -> str:
    """A class that came by pickle has no module here, and is known by its methods' code."""
    parts = [kind.__qualname__]
    for base in kind.__mro__[:-1]:
        if base.__module__.startswith("treadle."):
            parts.append(module_digest(base.__module__))
        elif outside_too:
            has_file = base.__module__ != "__main__" and base.__module__ in sys.modules
            codes = [it.__code__ for it in vars(base).values() if hasattr(it, "__code__")]
            parts.append(module_digest(base.__module__) if has_file else marshal.dumps(codes).hex())
    return " ".join(parts)


@cache  # an upgrade may replace the file while its old code still runs
def module_digest(name: str) -> str:
    return hashlib.sha256(Path(str(sys.modules[name].__file__)).read_bytes()).hexdigest()[:32]
