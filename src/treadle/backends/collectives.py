"""How the ranks of one model exchange activations. A single rank is given None instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Collectives(Protocol):
    """Tensors are `[rows, width]`, on the rank's device and of its activations' type.

    A call's argument may be overwritten as soon as the call returns.
    """

    def all_reduce(self, x: Tensor) -> None:
        """Replace the contiguous `x` by its sum over the ranks of this stage."""

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Put the stage's tensors side by side, given each rank's width.

        Only the first rank's result has meaning. The others' has the same shape.
        """

    def send(self, x: Tensor) -> None:
        """Hand `x` to the same tensor rank of the next stage, without waiting for it."""

    def receive(self, rows: int, width: int) -> Tensor:
        """Wait for the next tensor that the stage before has sent."""
