"""A scheduler's place among its peers."""

from dataclasses import dataclass

from treadle.args.server_args import ServerArgs
from treadle.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """One object, so that a new kind of parallelism does not change the hooks' signatures."""

    tp_rank: int = 0
    pp_rank: int = 0
    dp_rank: int = 0


def shard_of(args: ServerArgs, ranks: Ranks) -> Shard:
    return Shard(ranks.tp_rank, args.tp_size, ranks.pp_rank, args.pp_size)


def position_of(shard: Shard) -> int:
    """A rank's number in its replica, counted from the last stage.

    Number 0 has the logits, so it decides for the replica, and it is on the front end's node.
    """
    return (shard.pp_size - 1 - shard.pp_rank) * shard.tp_size + shard.tp_rank


def stage_of(shard: Shard) -> range:
    """The positions of the ranks that have the same layers."""
    first = position_of(shard) - shard.tp_rank
    return range(first, first + shard.tp_size)


def local_ranks(args: ServerArgs) -> list[Ranks]:
    """This node's ranks: the same block of positions from each replica."""
    count = args.tp_size * args.pp_size // args.nnodes
    return [
        Ranks(
            tp_rank=position % args.tp_size,
            pp_rank=args.pp_size - 1 - position // args.tp_size,
            dp_rank=replica,
        )
        for replica in range(args.dp_size)
        for position in range(args.node_rank * count, (args.node_rank + 1) * count)
    ]


def rank_label(args: ServerArgs, ranks: Ranks) -> str:
    """Such as `PP1 TP0`. It is empty for a lone scheduler."""
    kinds = (
        ("DP", ranks.dp_rank, args.dp_size),
        ("PP", ranks.pp_rank, args.pp_size),
        ("TP", ranks.tp_rank, args.tp_size),
    )
    return " ".join(f"{kind}{rank}" for kind, rank, size in kinds if size > 1)
