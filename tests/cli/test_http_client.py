"""What the client makes of replies that end badly."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

import pytest

from treadle.cli.http_client import Client

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def problem_with(answer, trickle=b"", timeout=60):
    def serve():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.recv(4096)
            connection.sendall(answer)
            while trickle:
                connection.sendall(trickle)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        client = Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=timeout)
        return asyncio.run(client.request("/")).problem


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (CHUNKED + b"1\r\na\r\n0\r\n\r\n", None),
        (CHUNKED + b"1\r\na\r\n", "the server closed the connection early"),
        (OK + b"Content-Length: 2\r\n\r\na", "the server closed the connection early"),
        (b"", "the server closed the connection early"),
        (b"SSH-2.0\r\n", "the reply is not HTTP/1.1"),
    ],
)
def test_only_a_whole_reply_has_no_problem(answer, problem):
    assert problem_with(answer) == problem


def test_the_timeout_is_for_the_whole_reply():
    assert problem_with(CHUNKED, b"1\r\na\r\n", timeout=0.2) == "no full reply within 0.2 s"
