"""The connections between the ranks of one replica, over gloo."""

import ctypes
import os
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore, ProcessGroupGloo, Store, TCPStore, Work

from treadle.args.port_args import PortArgs
from treadle.errors import EngineError

# Waiting is no failure: a server may be idle. The launchers notice a dead rank or link.
_FOR_EVER = timedelta(days=36_500)
_SECONDS_FOR_THE_CAUSE = 3.0
_PR_SET_TIMERSLACK = 29
_TIMER_SLACK_NANOSECONDS = 100_000_000
_MESSAGES, _TENSORS = 0, 1  # gloo keeps the order within a tag


def open_store(port_args: PortArgs, is_host: bool, timeout: timedelta) -> Store:
    """Where ranks find each other: a private file on one machine, a port of node 0 on several."""
    if port_args.store_address is None:
        store = FileStore(f"{port_args.directory}/store")
        store.set_timeout(timeout)
        return store
    host, port = port_args.store_address
    listener = None
    if is_host:  # left to itself, the store would listen on every interface
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach()
    return TCPStore(
        host, port, None, is_host, timeout, wait_for_workers=False, master_listen_fd=listener
    )


class Peers:
    """Ordered transfers between any two ranks, which are named by their positions."""

    def __init__(
        self, store: Store, position: int, size: int, host: str, timeout: timedelta
    ) -> None:
        self.position, self.size = position, size
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        with ThreadPoolExecutor(1) as passing_thread:
            options._devices = [passing_thread.submit(_gloo_device, host).result()]
        options._threads, options._timeout = 1, timeout
        self._group = gloo(store, position, size, options)
        self._pending: defaultdict[tuple[int, int], deque[Work]] = defaultdict(deque)
        # More than the steps in flight can need, so that only a long step ever waits for room.
        self._max_pending = 4 * size + 4

    def isend(self, tensor: torch.Tensor, peer: int, tag: int = _TENSORS) -> None:
        """Start to send a tensor that will not change any more."""
        pending = self._pending[peer, tag]
        with peer_errors():
            pending.append(self._group.send([tensor], peer, tag))
            if len(pending) > self._max_pending:
                pending.popleft().wait(_FOR_EVER)

    def exchange(
        self,
        outgoing: dict[int, torch.Tensor],
        incoming: dict[int, torch.Tensor],
        tag: int = _TENSORS,
    ) -> None:
        """Send and fill these contiguous tensors, by peer, and wait for all of it."""
        group = self._group
        with peer_errors():
            works = [group.recv([tensor], peer, tag) for peer, tensor in incoming.items()]
            works += [group.send([tensor], peer, tag) for peer, tensor in outgoing.items()]
            for work in works:
                work.wait(_FOR_EVER)

    def send_message(self, data: bytes, peers: range) -> None:
        length = torch.tensor([len(data)])
        body = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        for peer in peers:
            self.isend(length, peer, _MESSAGES)
            self.isend(body, peer, _MESSAGES)

    def receive_message(self, peer: int) -> bytearray:
        length = torch.empty(1, dtype=torch.int64)
        self.exchange({}, {peer: length}, _MESSAGES)
        data = bytearray(int(length))
        self.exchange({}, {peer: torch.frombuffer(data, dtype=torch.uint8)}, _MESSAGES)
        return data


@contextmanager
def peer_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        # The first process to end is the one that is blamed, and that should be the peer.
        time.sleep(_SECONDS_FOR_THE_CAUSE)
        reason = str(error).partition("\n")[0]
        raise EngineError(f"the connection to another rank broke: {reason}") from None


def _gloo_device(host: str) -> Any:
    """Its thread takes after the one that makes it, which lets us mend two of its habits."""
    if sys.platform == "linux":
        # It spins on a lock. If it could preempt the holder, it would spin for a whole time slice.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # When idle it wakes every 10 ms, unless its timer may be late. Data still wakes it at once.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NANOSECONDS))
    return ProcessGroupGloo.create_device(hostname=host)
