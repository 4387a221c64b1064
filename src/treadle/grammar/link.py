"""The scheduler's end of the grammar process. Sending never blocks, so no step waits for that."""

import os
import select
import socket
import subprocess
import sys
import weakref
from contextlib import suppress

import msgspec

from treadle.grammar.protocol import LENGTH_BYTES, Answer, Order, frame

_READ_BYTES = 2**16


class Link:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "treadle.grammar.process"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._socket.setblocking(False)
        self._poller = select.poll()
        self._unsent, self._unread = bytearray(), bytearray()
        self._decoder = msgspec.msgpack.Decoder(Answer)
        self.close = weakref.finalize(self, _close, self._socket, self.process)

    def send(self, order: Order) -> None:
        """What the socket does not take now goes with later calls. `receive` notices a death."""
        self._unsent += frame(order)
        self._flush()

    def receive(self, *, wait: bool) -> Answer:
        """What has arrived, which may be nothing even after a wait. Raises `ConnectionError`."""
        if wait:
            self._poller.register(self._socket, select.POLLIN | select.POLLOUT * bool(self._unsent))
            self._poller.poll()
        self._flush()
        states: Answer = {}
        unread = self._unread
        with suppress(BlockingIOError):
            while data := self._socket.recv(_READ_BYTES):
                unread += data
            raise ConnectionError
        while len(unread) >= (end := LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES])):
            states |= self._decoder.decode(unread[LENGTH_BYTES:end])
            del unread[:end]
        return states

    def _flush(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError, ConnectionError):
                del self._unsent[: self._socket.send(self._unsent)]


def _close(link: socket.socket, process: subprocess.Popen[bytes]) -> None:
    link.close()
    process.kill()
    process.wait()
