"""Setting up NCCL within `--dist-timeout`."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from treadle.errors import EngineError
from treadle.models.shard import Shard
from treadle.runner.parallel.collectives import GpuCollectives

# A stage may wait long for another, which is no failure. The launchers notice a dead rank or link.
_FOR_EVER = timedelta(days=36_500)


@contextmanager
def join_over_nccl(
    store: c10d.Store, shard: Shard, dtype: torch.dtype, device: torch.device, timeout: timedelta
) -> Iterator[GpuCollectives]:
    """Connect to the other ranks. Until the block ends, no wait for them exceeds `timeout`."""
    nccl: Any = c10d.ProcessGroupNCCL
    groups = []

    def new_group(name: str, rank: int, size: int) -> Any:
        options = nccl.Options()
        options._timeout = timeout  # the watchdog ends the process if an operation takes longer
        groups.append(nccl(c10d.PrefixStore(name, store), rank, size, options))
        return groups[-1]

    collectives = GpuCollectives(new_group, shard, dtype, device)
    x = torch.zeros(1, 1, dtype=dtype, device=device)
    connected: Future[None] = Future()

    def connect() -> None:
        try:
            with torch.cuda.device_of(x):  # a new thread starts on GPU 0
                _use_each_link(collectives, shard, x)
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    # NCCL connects at a link's first use, in a call that no timeout of PyTorch's interrupts.
    threading.Thread(target=connect, daemon=True).start()
    try:
        connected.result(timeout.total_seconds())
    except TimeoutError:
        raise EngineError(
            f"NCCL did not connect the ranks within --dist-timeout {timeout.total_seconds():g}: "
            "NCCL_DEBUG=INFO shows where it waits"
        ) from None
    yield collectives
    for group in groups:
        group._set_default_timeout(_FOR_EVER)


def _use_each_link(collectives: GpuCollectives, shard: Shard, x: torch.Tensor) -> None:
    if not shard.is_first_stage:
        x = collectives.receive(*x.shape)
    collectives.all_reduce(x)
    if not shard.is_last_stage:
        collectives.send(x)
    x.item()  # waits for the device
