"""The CPU back end: its kernels, threads and KV memory, and models compiled for them."""

import os
from collections.abc import Callable, Sequence

from treadle.backends.cpu import _native
from treadle.backends.cpu.packer import CpuPacker
from treadle.backends.cpu.recorder import Recorder
from treadle.backends.interface import Model, Packer
from treadle.config.model_config import LayerCache
from treadle.errors import ConfigError

KERNELS_VARIABLE = "TREADLE_CPU_KERNELS"
# Larger steps run in slices of these sizes, so working memory is the same for any limits.
FORWARD_ROWS = 288
LOGIT_ROWS = 32

Span = tuple[list[int], int, list[int]]  # token ids, the first one's position, the pages


def choose_kernels() -> str:
    """The fastest kernels that this CPU can run, unless the environment names others."""
    usable = _native.usable_kernels()
    name = os.environ.get(KERNELS_VARIABLE, "").strip().lower() or usable[0]
    if name not in usable:
        raise ConfigError(f"{KERNELS_VARIABLE} is {name!r}; this CPU can run {', '.join(usable)}")
    return name


class CpuBackend:
    def __init__(self, threads: int, num_pages: int, layers: list[LayerCache]) -> None:
        self.kernels = choose_kernels()
        self.cpu = _native.Cpu(self.kernels, threads)
        self._head_dims = [layer.head_dim for layer in layers]
        try:
            self._cache = _native.KvCache(num_pages, [(c.kv_heads, c.head_dim) for c in layers])
        except MemoryError:
            raise ConfigError("the KV pool cannot be reserved: lower --max-total-tokens") from None

    def compile(self, build: Callable[[Packer], Model], quantization: str | None) -> "CpuModel":
        packer = CpuPacker(self.cpu, quantization)
        model = build(packer)
        body, ops = self._start_program(FORWARD_ROWS)
        hidden = model.forward(ops)
        head, ops = self._start_program(LOGIT_ROWS)
        logits = model.logits(ops, ops.take_rows(hidden))
        return CpuModel(body, head, logits.buffer, packer.total_bytes)

    def _start_program(self, rows: int) -> tuple[_native.Program, Recorder]:
        program = _native.Program(self.cpu, self._cache, rows)
        return program, Recorder(program, rows, self._head_dims)


class CpuModel:
    def __init__(
        self,
        body: _native.Program,
        head: _native.Program,
        logits: _native.Buffer,
        weight_bytes: int,
    ) -> None:
        self._body = body
        self._head = head
        self._logits = logits
        self.weight_bytes = weight_bytes

    def forward(self, spans: Sequence[Span], wanted_rows: Sequence[int]) -> None:
        """Run up to `FORWARD_ROWS` tokens, and keep the hidden states of the wanted ones."""
        self._body.run(spans, wanted_rows)

    def logits(self, first: int, count: int) -> _native.Buffer:
        """The logits of up to `LOGIT_ROWS` of the wanted rows, valid until the next call."""
        self._head.run((), range(first, first + count))
        return self._logits
