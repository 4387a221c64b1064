"""Which combinations of ranks, replicas and nodes can work, whatever the model."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from treadle.errors import ConfigError

if TYPE_CHECKING:
    from treadle.config.server_args import ServerArgs

_ADDRESS = re.compile(r"(?:tcp://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.IGNORECASE)


def check_layout(args: ServerArgs) -> None:
    ranks, nodes = args.tp_size * args.pp_size, args.nnodes
    if ranks % nodes:
        raise ConfigError(
            f"--tp {args.tp_size} times --pp {args.pp_size} must be a multiple of --nnodes {nodes}"
            ": for whole replicas on several machines, start a server on each behind a gateway"
        )
    if args.node_rank >= nodes:
        raise ConfigError(f"--node-rank {args.node_rank} must be below --nnodes {nodes}")
    if args.dist_init_addr is not None:
        if nodes == 1:
            raise ConfigError("--dist-init-addr does nothing without --nnodes")
        split_address(args.dist_init_addr)
    if args.dp_size == 1 and args.load_balance_method != "cache_aware":
        raise ConfigError("--load-balance-method does nothing without --dp-size")


def split_address(address: str | None) -> tuple[str, int]:
    """The host and the port of `--dist-init-addr`, which only `treadle plan` can do without."""
    if address is None:
        raise ConfigError("--nnodes needs --dist-init-addr, the HOST:PORT of node 0")
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match[3]) < 65_536:
        raise ConfigError(
            f"--dist-init-addr takes HOST:PORT, as in 10.0.0.1:5000 or [fd00::1]:5000: {address!r}"
        )
    return match[1] or match[2], int(match[3])
