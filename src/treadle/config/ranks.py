"""A scheduler's place among its peers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """One object, so that a new kind of parallelism does not change the hooks' signatures."""

    tp_rank: int = 0
    pp_rank: int = 0
    dp_rank: int = 0
