"""The TCP connection between the launcher of node 0 and that of another node. It carries JSON."""

import socket
from typing import Any, Literal

import msgspec

from treadle.ipc import Channel
from treadle.messages import Message
from treadle.planner.plan import Plan

SECONDS_OF_SILENCE = 8  # after which the link counts as cut
_MAX_MESSAGE_BYTES = 2**20


class Hello(Message):
    node_rank: int
    settings: dict[str, Any]  # what must be the same on every node
    memory_bytes: int


class Welcome(Message):
    plan: Plan
    store_port: int
    kv_cache_dtype: Literal["auto", "float16", "int16", "int8"]  # what the plan counted with


class Ready(Message):
    scheduler_infos: list[dict[str, Any]]


class Goodbye(Message):
    failure: str | None = None  # None is an orderly stop
    is_refusal: bool = False  # the nodes' arguments cannot work


NodeMessage = Hello | Welcome | Ready | Goodbye


class NodeLink:
    def __init__(self, connection: socket.socket) -> None:
        self.own_host: str = connection.getsockname()[0]
        self.peer_host: str = connection.getpeername()[0]
        self._channel = Channel(connection, max_bytes=_MAX_MESSAGE_BYTES)
        self.close = self._channel.close
        # The kernels exchange the heartbeats, so a busy process cannot be taken for a dead one.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            ("TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE", 1),
            ("TCP_KEEPINTVL", 1),
            ("TCP_KEEPCNT", SECONDS_OF_SILENCE - 1),
            ("TCP_USER_TIMEOUT", SECONDS_OF_SILENCE * 1000),
        ):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: NodeMessage) -> None:
        self._channel.send(msgspec.json.encode(message))

    def receive(self, timeout: float | None = None) -> NodeMessage | None:
        """The next message, or None if the peer is gone, late or not a node."""
        try:
            frame = self._channel.receive(timeout)
            message: NodeMessage = msgspec.json.decode(frame, type=NodeMessage)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return message
