"""A packer that takes a model's matrices from the weight cache."""

from collections.abc import Iterator

from treadle.backends.cpu import _native
from treadle.backends.cpu.packer import CpuPacker
from treadle.backends.cpu.weight_cache import WeightCache
from treadle.backends.cpu.weight_key import weight_key
from treadle.backends.interface import StoredMatrix
from treadle.system import is_faster_copied

_UNPACKED = ("bias", "input_order", "adapters")


class CachedPacker(CpuPacker):
    """Its matrices stay empty, and take no memory, until `finish` knows them all."""

    def __init__(self, cache: WeightCache, cpu: _native.Cpu, *settings: str | None) -> None:
        super().__init__(cpu, *settings)
        self._cache, self._settings = cache, settings
        self._pending: list[tuple[_native.Matrix, StoredMatrix]] = []

    def fill(self, matrix: _native.Matrix, stored: StoredMatrix) -> None:
        self._pending.append((matrix, stored))

    def finish(self) -> None:
        sizes = [len(matrix.packed()) for matrix, _ in self._pending]
        recipes = [
            [item for item in vars(stored).items() if item[0] not in _UNPACKED]
            for _, stored in self._pending
        ]
        key = weight_key(self._cpu, [self._cpu.kernels, self._settings, recipes])
        weights, at = self._cache.get(self._cpu, key, sum(sizes), self._pack_each), 0
        copies = bool(weights) and is_faster_copied(sum(sizes))
        for (matrix, stored), size in zip(self._pending, sizes, strict=True):
            if weights:
                matrix.use_packed(weights[at : at + size], copies)
            else:
                super().fill(matrix, stored)
            at += size

    def _pack_each(self) -> Iterator[memoryview]:
        """Each in memory of its own, which is given back once it is written."""
        for _, stored in self._pending:
            yield CpuPacker(self._cpu, *self._settings).segment(stored).packed()
