"""NCCL's set-up, with gloo in its place."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from treadle.errors import EngineError
from treadle.models.shard import Shard
from treadle.runner.parallel.nccl import join_over_nccl

TIMEOUT = timedelta(seconds=61)


@pytest.fixture
def groups(monkeypatch):
    made = []

    class LazyGroup:
        """Like NCCL's, it connects at its first use, and that ignores its timeout."""

        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.place, self.timeout, self.gloo = (store, rank, size), options._timeout, None
            made.append(self)

        def _set_default_timeout(self, timeout):
            self.timeout = timeout

        def __getattr__(self, operation):
            if self.gloo is None:
                options = dist.ProcessGroupGloo._Options()
                options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
                self.gloo = dist.ProcessGroupGloo(*self.place, options)
            return getattr(self.gloo, operation)

    monkeypatch.setattr(c10d, "ProcessGroupNCCL", LazyGroup, raising=False)
    return made


def join(store, shard, timeout=TIMEOUT):
    return join_over_nccl(store, shard, torch.float32, torch.device("cpu"), timeout)


def test_ranks_connect_before_loading_and_only_the_start_has_a_timeout(groups):
    store, while_loading = dist.HashStore(), set()

    def look():
        while_loading.update((group.gloo is not None, group.timeout) for group in groups)

    def start(shard):
        with join(store, shard):
            all_loading.wait()

    all_loading = threading.Barrier(6, look, TIMEOUT.seconds)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, [Shard(tp, 2, pp, 3) for tp in range(2) for pp in range(3)]))
    assert while_loading == {(True, TIMEOUT)}
    assert min(group.timeout for group in groups) > timedelta(days=365)


def test_a_rank_that_does_not_connect_is_given_up_on(groups):
    store, before = dist.HashStore(), set(threading.enumerate())
    with (
        pytest.raises(EngineError, match=r"NCCL did not connect .* --dist-timeout 0\.1: "),
        join(store, Shard(0, 2), timedelta(seconds=0.1)),
    ):
        pass
    with join(store, Shard(1, 2)):  # lets the thread that still waits end
        for thread in set(threading.enumerate()) - before:
            thread.join()
