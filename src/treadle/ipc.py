"""Typed one-way channels: msgpack over ZeroMQ on Unix sockets."""

from typing import Any, Generic, TypeVar

import msgspec
import zmq

from treadle.messages import Message

T = TypeVar("T")


class Sender:
    """Sends to the `Receiver` at an address, which need not exist yet. It never blocks."""

    def __init__(self, address: str) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 10)
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()

    def send(self, message: Message) -> None:
        self._socket.send(self._encoder.encode(message))

    def close(self) -> None:
        self._socket.close()


class Receiver(Generic[T]):
    """Owns an address and decodes what arrives as `message_type`."""

    def __init__(self, address: str, message_type: Any) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._socket.setsockopt(zmq.RCVHWM, 0)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.bind(address)
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(message_type)

    def receive(self, timeout: float | None = None) -> list[T]:
        """Return all that has arrived, after waiting up to `timeout` seconds (None: for ever)."""
        if timeout != 0:
            self._socket.poll(None if timeout is None else round(timeout * 1000))
        messages = []
        while self._socket.get(zmq.EVENTS):
            messages.append(self._decoder.decode(self._socket.recv()))
        return messages

    def fileno(self) -> int:
        """For `loop.add_reader`. It signals edges only, so call `receive(0)` once after adding."""
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
