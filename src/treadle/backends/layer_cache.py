"""What a layer keeps between steps."""

from dataclasses import dataclass
from typing import Literal

LONGEST_TEXT = 2**16  # that is read in one pass
WIDEST_TEXT_HEAD = 512


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps. `kind` decides from where a cached prefix can resume.

    A "shared" layer keeps nothing, and repeats the heads, width and window of its source.
    In a "recurrent" one, `kv_heads` and `head_dim` describe the keys. With a `head_dim` of 0, it
    is only a convolution over the values. With "none", it attends within whole texts.
    """

    kind: Literal["full", "window", "recurrent", "shared", "none"]
    kv_heads: int
    head_dim: int
    window: int = 0  # the positions that a token sees, its own included; 0 is all
    source: int = -1  # "shared": the index of the layer that it reads, in the same list
    value_heads: int = 0  # these three are for "recurrent"
    value_dim: int = 0
    conv_taps: int = 0
    behind: int = 0  # these two are for "none": how many other positions a token sees each way
    ahead: int = 0

    @property
    def conv_columns(self) -> int:
        return 2 * self.kv_heads * self.head_dim + self.value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        """One request's fp32 state: a matrix for each value head, and the convolution's tail."""
        if self.kind != "recurrent":
            return 0
        matrices = self.value_heads * self.head_dim * self.value_dim
        return 4 * (matrices + (self.conv_taps - 1) * self.conv_columns)
