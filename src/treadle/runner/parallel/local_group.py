"""A short cut for small all-reduces between the ranks of a stage that is on one machine.

A decode step makes two per layer, and each would wake gloo's threads several times.
Both ends know each size, so it skips `ipc.Channel`, whose framing copies the data.
"""

import socket

import torch

from treadle.runner.parallel.peers import peer_errors

MAX_BYTES = 2**16
_BUFFER_BYTES = 4 * MAX_BYTES  # so that all can send before any receives
_POSITION_BYTES = 4


class LocalGroup:
    """Unix sockets at `stem`-POSITION. Every rank must exist before the first calls `connect`."""

    def __init__(self, stem: str, position: int, stage: range) -> None:
        self._stem, self._position, self._stage = stem, position, stage
        self._sockets: dict[int, socket.socket] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{stem}-{position}")
        self._listener.listen(len(stage))

    def connect(self) -> None:
        with self._listener, peer_errors():
            for peer in range(self._stage.start, self._position):
                self._sockets[peer] = socket.socket(socket.AF_UNIX)
                self._sockets[peer].connect(f"{self._stem}-{peer}")
                self._sockets[peer].sendall(self._position.to_bytes(_POSITION_BYTES))
            for _ in range(self._position + 1, self._stage.stop):
                connection, _address = self._listener.accept()
                self._sockets[int.from_bytes(connection.recv(_POSITION_BYTES))] = connection
        for connection in self._sockets.values():
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def all_gather(self, x: torch.Tensor) -> dict[int, torch.Tensor]:
        """Give `x`, of at most `MAX_BYTES`, to the others, and return theirs by position."""
        data, theirs = x.view(torch.uint8).numpy().data, {}
        with peer_errors():
            for connection in self._sockets.values():
                connection.sendall(data)
            for peer, connection in self._sockets.items():
                received = bytearray(data.nbytes)
                unfilled = memoryview(received)
                while unfilled:
                    if not (count := connection.recv_into(unfilled)):
                        raise ConnectionError("it was closed")
                    unfilled = unfilled[count:]
                theirs[peer] = torch.frombuffer(received, dtype=x.dtype).view_as(x)
        return theirs
