"""Runs a model's own loader on tensors that have a shape and a type, but no values."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from treadle.backends.counting import CountingPacker
from treadle.backends.interface import Norm, StoredTensor, row_bytes
from treadle.checkpoint.dummy import DummyCheckpoint
from treadle.checkpoint.gguf.reader import GgufCheckpoint
from treadle.checkpoint.tensors import Slices, Tensor
from treadle.models.config import ModelConfig
from treadle.models.registry import architecture_for, gguf_format_for
from treadle.models.shard import Shard
from treadle.models.weights import T, Weights


class DryRun:
    """The types are those in a GGUF file's header, or else the one that `config.json` names."""

    def __init__(self, config: ModelConfig, load_format: str = "auto") -> None:
        self._config, self._dummy = config, DummyCheckpoint(config.dtype)
        self._architecture = architecture_for(config.raw)
        self._gguf: GgufCheckpoint | None = None
        self.layer_types: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by layer
        if (header := config.raw.gguf) and load_format != "dummy":
            tensors = gguf_format_for(header).tensors(header)
            self._gguf = GgufCheckpoint(tensors, header.files)
            for name, info in tensors.items():
                *layer, module = name.split(".", 3)
                self.layer_types[".".join(layer)].append((module, info.dtype))

    def load(self, shard: Shard, packer: CountingPacker) -> None:
        """Add this rank's weights to the packer's count."""
        config = self._config
        self._architecture(_DryWeights(config, shard, config.max_context_length, self, packer))

    def __contains__(self, name: str) -> bool:
        return name in (self._gguf or self._dummy)

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        typed = self._gguf.info(name, shape) if self._gguf else self._dummy
        return _Blank(typed.dtype, shape)


@dataclass(frozen=True)
class _Blank(Tensor):
    dtype: str
    shape: tuple[int, ...]

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        """Only vectors are read. These bytes are a small positive number in each float type."""
        yield start, memoryview(b"<" * (len(range(self.shape[0])[start:stop]) * row_bytes(self)))


class _DryWeights(Weights):
    source: DryRun
    packer: CountingPacker

    def each(
        self, indices: range, load: Callable[[int], T], kind: Callable[[int], Hashable]
    ) -> list[T]:
        loaded: dict[Hashable, tuple[T, int]] = {}
        results, packer = [], self.packer
        for index in indices:
            key = kind(index), *self.source.layer_types.get(f"{self.prefix}{index}", ())
            before = packer.total_bytes
            if key not in loaded:
                loaded[key] = load(index), packer.total_bytes - before
            result, size = loaded[key]
            packer.total_bytes = before + size
            results.append(result)
        return results

    def norm(self, module: str, size: int | None = None, *, bias: bool = False) -> Norm:
        """Adding the offset to each value would take most of a dry run's time."""
        return Weights.norm(replace(self, norm_offset=0.0), module, size, bias=bias)
