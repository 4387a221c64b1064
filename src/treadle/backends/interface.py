"""The op set that models are written against, and that each back end implements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

# Each back end has its own types for these. Model code only passes them on.
Activations: TypeAlias = Any  # one row per token
Matrix: TypeAlias = Any
Vector: TypeAlias = Any

FloatType = Literal["f32", "f16", "bf16"]


class StoredTensor(Protocol):
    """A tensor in a checkpoint, not read yet."""

    @property
    def dtype(self) -> FloatType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def slices(self) -> Iterator[tuple[int, memoryview]]:
        """Yield a few rows at a time, with the first one's index. Each lasts until the next."""


@dataclass(frozen=True)
class Rope:
    """Pair `i` of a head turns by `position * frequencies[i]`, and is multiplied by `scale`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


class Packer(Protocol):
    """Turns stored tensors into a back end's weights."""

    def vector(self, tensor: StoredTensor) -> Vector: ...

    def matrix(
        self,
        parts: Sequence[StoredTensor],
        biases: Sequence[StoredTensor] = (),
        *,
        gated: bool = False,
        sensitive: bool = False,
    ) -> Matrix:
        """Stack the parts' rows. A `sensitive` matrix is never quantized below 8 bits.

        A `gated` one has two parts, and is the first matrix of `Ops.mlp`.
        """


class Ops(Protocol):
    """All the arithmetic of a forward pass, over the current batch."""

    def embed(self, table: Matrix) -> Activations: ...

    def norm(
        self, x: Activations, residual: Activations | None, weight: Vector, eps: float
    ) -> tuple[Activations, Activations]:
        """Return the RMS norm of `x + residual`, and that sum as the next residual."""

    def linear(self, x: Activations, matrix: Matrix) -> Activations: ...

    def mlp(self, x: Activations, gate_up: Matrix, down: Matrix) -> Activations:
        """`down(silu(gate(x)) * up(x))`"""

    def attention(
        self, qkv: Activations, layer: int, query_heads: int, rope: Rope, scale: float
    ) -> Activations:
        """Apply RoPE, write this layer's KV cache and attend causally. It may change `qkv`."""

    def take_rows(self, x: Activations) -> Activations:
        """Keep the rows whose logits are wanted."""


class Model(Protocol):
    """An architecture with its weights. A back end may call each method once and replay its ops."""

    def forward(self, ops: Ops) -> Activations:
        """The final hidden states of the rows whose logits are wanted."""

    def logits(self, ops: Ops, hidden: Activations) -> Activations: ...
