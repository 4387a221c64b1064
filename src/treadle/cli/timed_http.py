"""An HTTP client that only notes when each piece of a reply arrives.

It often shares the cores with the server that it measures, so all parsing waits for the end.
"""

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any

import httptools

from treadle.cli.address import Address


@dataclass
class Reply:
    status: int = 0
    pieces: list[tuple[float, bytes]] = field(default_factory=list)  # with `perf_counter` times
    error: str | None = None  # why the reply is missing or cut off

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)

    @property
    def problem(self) -> str | None:
        if self.error or self.status == 200:
            return self.error
        return f"HTTP {self.status}: {' '.join(self.body.decode(errors='replace').split())[:300]}"


class Client:
    """Talks to one server, on a new connection for each request."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600.0) -> None:
        self._address = Address.parse(url)
        self._timeout = timeout
        self._headers = f"Host: {self._address.authority}\r\nConnection: close\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self.url = self._address.url

    async def request(self, path: str, payload: dict[str, Any] | None = None) -> Reply:
        """POST the payload, or GET without one. A failure is told in the reply."""
        address = self._address
        body = b"" if payload is None else json.dumps(payload).encode()
        head = f"{'POST' if body else 'GET'} {address.root}{path} HTTP/1.1\r\n{self._headers}"
        if body:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        recorder = _Recorder()
        try:
            async with asyncio.timeout(self._timeout):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: recorder, address.host, address.port, ssl=address.is_tls or None
                )
                try:
                    transport.write(head.encode() + b"\r\n" + body)
                    await recorder.ended.wait()
                finally:
                    transport.abort()
        except TimeoutError:
            recorder.reply.error = f"no full reply within {self._timeout:g} s"
        except OSError as error:
            recorder.reply.error = f"cannot connect to {self.url}: {error.strerror or error}"
        return recorder.reply


class _Recorder(asyncio.Protocol):
    """Both asyncio's protocol and httptools'."""

    def __init__(self) -> None:
        self.reply = Reply()
        self.ended = asyncio.Event()
        self._parser = httptools.HttpResponseParser(self)
        self._states_its_end = False

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end("the reply is not HTTP/1.1")

    def connection_lost(self, exc: Exception | None) -> None:
        is_whole = self.reply.status and not self._states_its_end
        self._end(None if is_whole else "the server closed the connection early")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._states_its_end |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.reply.pieces.append((time.perf_counter(), body))

    def on_message_complete(self) -> None:
        self._end(None)

    def _end(self, error: str | None) -> None:
        if not self.ended.is_set():
            self.reply.error = error
            self.ended.set()
