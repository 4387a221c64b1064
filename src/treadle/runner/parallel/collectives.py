"""The collectives of a rank: over gloo on CPUs, and over NCCL on GPUs."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.models.shard import Shard
from treadle.planner.ranks import stage_of
from treadle.runner.parallel.local_group import MAX_BYTES, LocalGroup
from treadle.runner.parallel.peers import Peers

_MAX_VALUES_IN_ONE_ROUND = 65_536  # beyond this, bytes cost more than a second round trip
_MAX_PENDING_SENDS = 8


class CpuCollectives:
    """Sums are made in the order of the ranks, so their rounding does not depend on the batch.

    The order in gloo's own all-reduce depends on where a value lies in the tensor.
    """

    def __init__(
        self, peers: Peers, shard: Shard, dtype: torch.dtype, local_group: LocalGroup | None = None
    ) -> None:
        self._peers, self._dtype, self._local_group = peers, dtype, local_group
        self._own, self._stage = peers.position, stage_of(shard)
        self._others = [peer for peer in self._stage if peer != self._own]

    def all_reduce(self, x: Tensor) -> None:
        if not self._others or not x.numel():
            return
        if self._local_group and x.nbytes <= MAX_BYTES:
            self._add_up(x, self._local_group.all_gather(x))
        elif len(self._others) == 1 or x.numel() <= _MAX_VALUES_IN_ONE_ROUND:
            self._sum_into(x, dict.fromkeys(self._others, x))
        else:  # each rank adds up one part, and hands it round
            parts = dict(zip(self._stage, x.view(-1).tensor_split(len(self._stage)), strict=True))
            own = parts.pop(self._own)
            self._sum_into(own, parts)
            self._peers.exchange(dict.fromkeys(self._others, own), parts)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if self._own != self._stage[0]:
            self._peers.exchange({self._stage[0]: x.contiguous()}, {})
            return x.new_zeros(len(x), sum(widths))
        parts = [x.new_empty(len(x), width) for width in widths[1:]]
        self._peers.exchange({}, dict(zip(self._others, parts, strict=True)))
        return torch.cat([x, *parts], dim=1)

    def send(self, x: Tensor) -> None:
        copy = x.clone(memory_format=torch.contiguous_format)
        self._peers.isend(copy, self._own - len(self._stage))

    def receive(self, rows: int, width: int) -> Tensor:
        x = torch.empty(rows, width, dtype=self._dtype)
        self._peers.exchange({}, {self._own + len(self._stage): x})
        return x

    def _sum_into(self, x: Tensor, outgoing: dict[int, Tensor]) -> None:
        terms = {peer: torch.empty_like(x) for peer in self._others}
        self._peers.exchange(outgoing, terms)
        self._add_up(x, terms)

    def _add_up(self, x: Tensor, terms: dict[int, Tensor]) -> None:
        first, *middle, last = (terms.get(peer, x) for peer in self._stage)
        for term in middle:
            first = first + term
        torch.add(first, last, out=x)


class GpuCollectives:
    """`new_group(name, rank, size)` joins a process group. Waiting blocks the stream only."""

    def __init__(
        self,
        new_group: Callable[[str, int, int], Any],
        shard: Shard,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._shard, self._dtype, self._device = shard, dtype, device
        self._stage = new_group(f"stage {shard.pp_rank}", shard.tp_rank, shard.tp_size)
        self._pipeline = new_group(f"pipeline {shard.tp_rank}", shard.pp_rank, shard.pp_size)
        self._sends: deque[Any] = deque()

    def all_reduce(self, x: Tensor) -> None:
        if self._shard.tp_size > 1 and x.numel():
            self._stage.allreduce([x]).wait()

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        padded = x.new_zeros(len(x), max(widths))
        padded[:, : x.shape[1]] = x
        parts = [torch.empty_like(padded) for _ in widths]
        self._stage.allgather([parts], [padded]).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def send(self, x: Tensor) -> None:
        copy = x.clone(memory_format=torch.contiguous_format)
        self._sends.append(self._pipeline.send([copy], self._shard.pp_rank + 1, 0))
        if len(self._sends) > _MAX_PENDING_SENDS:
            self._sends.popleft().wait()

    def receive(self, rows: int, width: int) -> Tensor:
        x = torch.empty(rows, width, dtype=self._dtype, device=self._device)
        self._pipeline.recv([x], self._shard.pp_rank - 1, 0).wait()
        return x
