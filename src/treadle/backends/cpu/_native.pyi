import enum
from collections.abc import Sequence

from typing_extensions import Buffer as Bytes

def usable_kernels() -> list[str]: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4

class Scope(enum.Enum):
    tokens = 0
    taken = 1

class Cpu:
    def __init__(self, kernels: str, threads: int, /) -> None: ...

class Arena:
    @property
    def total_bytes(self) -> int: ...

class KvCache:
    def __init__(self, pages: int, heads_and_widths: Sequence[tuple[int, int]], /) -> None: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, arena: Arena, rows: int, columns: int, format: Format, gated: bool, /
    ) -> None: ...
    @property
    def columns(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    def fill(self, first_row: int, data: Bytes, format: Format, /) -> None: ...
    def fill_bias(self, first_row: int, data: Bytes, format: Format, /) -> None: ...

class Buffer:
    def __init__(self, rows: int, width: int, /) -> None: ...
    @property
    def width(self) -> int: ...
    def read(self, row: int, /) -> bytes: ...
    def write(self, row: int, floats: bytes, /) -> None: ...

class Program:
    def __init__(self, cpu: Cpu, cache: KvCache, max_rows: int, /) -> None: ...
    def embed(self, table: Matrix, output: Buffer, /) -> None: ...
    def rotary_angles(
        self, frequencies: Sequence[float], scale: float, output: Buffer, /
    ) -> None: ...
    def add(self, scope: Scope, left: Buffer, right: Buffer, output: Buffer, /) -> None: ...
    def rms_norm(
        self, scope: Scope, x: Buffer, weight: Bytes, format: Format, eps: float, output: Buffer, /
    ) -> None: ...
    def linear(self, scope: Scope, x: Buffer, matrix: Matrix, output: Buffer, /) -> None: ...
    def attention(
        self, qkv: Buffer, angles: Buffer, layer: int, heads: int, scale: float, output: Buffer, /
    ) -> None: ...
    def take_rows(self, x: Buffer, output: Buffer, /) -> None: ...
    def run(
        self, sequences: Sequence[tuple[list[int], int, list[int]]], taken_rows: Sequence[int], /
    ) -> None: ...

class SamplingRules:
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: list[tuple[int, float]]
    prompt_length: int
    min_new_tokens: int
    stop_token_ids: list[int]
    logprobs: bool
    top_logprobs: int
    requested_logprobs: list[int]

def sample(
    cpu: Cpu, logits: Buffer, draws: Sequence[tuple[SamplingRules, int, int, list[int], Bytes]], /
) -> list[tuple[int, float, list[tuple[int, float]], list[tuple[int, float]]]]: ...
