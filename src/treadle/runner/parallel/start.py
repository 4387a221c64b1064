"""Joining the other ranks of a replica, and loading this one's part of the model."""

import os
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.planner.ranks import Ranks, local_ranks, position_of, shard_of, stage_of
from treadle.runner.model_runner import ModelRunner
from treadle.runner.parallel.collectives import CpuCollectives
from treadle.runner.parallel.local_group import LocalGroup
from treadle.runner.parallel.nccl import join_over_nccl
from treadle.runner.parallel.peers import Peers, open_store
from treadle.runner.parallel.runner import ParallelRunner


def start_rank(args: ServerArgs, port_args: PortArgs, ranks: Ranks) -> ParallelRunner:
    shard, local_number = shard_of(args, ranks), local_ranks(args).index(ranks)
    position, size = position_of(shard), args.tp_size * args.pp_size
    local_group = None
    if args.device != "cuda" and size // args.nnodes % args.tp_size == 0:
        stem = f"{port_args.directory}/rank-{ranks.dp_rank}"
        local_group = LocalGroup(stem, position, stage_of(shard))
    timeout = timedelta(seconds=args.dist_timeout)
    shared = open_store(port_args, args.node_rank == local_number == 0, timeout)
    store = c10d.PrefixStore(f"replica {ranks.dp_rank}", shared)
    peers = Peers(store, position, size, port_args.rank_host, timeout)  # waits for all the ranks
    if local_group:
        local_group.connect()
    if args.backend == "cpu":
        torch.set_num_threads(1)  # the kernels have threads of their own
    dtype = torch.float32 if args.backend == "cpu" else getattr(torch, args.dtype)
    if args.device == "cuda":
        if args.nnodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(device := torch.device("cuda", local_number))
        with join_over_nccl(store, shard, dtype, device, timeout) as collectives:
            local = ModelRunner.from_args(args, shard, collectives, local_number)
    else:
        local = ModelRunner.from_args(args, shard, CpuCollectives(peers, shard, dtype, local_group))
    return ParallelRunner(local, peers, args.pp_size)
