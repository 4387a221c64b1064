import json
import socket
from contextlib import contextmanager

from tests.servers import wait_until

ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


def greedy(max_new_tokens=8, **params):
    return {"temperature": 0, "max_new_tokens": max_new_tokens, **params}


def generate(server, params=None, **body):
    reply = server.post("/generate", {"sampling_params": params or greedy(), **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


def stream(server, params=None, **body):
    reply = server.post(
        "/generate", {"sampling_params": params or greedy(), "stream": True, **body}
    )
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    *events, done = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def load(server):
    return server.get("/get_load").json()[0]


def wait_for_requests(server, count):
    wait_until(lambda: load(server)["num_reqs"] == count)


@contextmanager
def paused(server):
    """Requests wait in the queue meanwhile."""
    assert server.post("/pause_generation", {"mode": "in_place"}).json()["status"] == "ok"
    try:
        yield
    finally:
        assert server.post("/continue_generation").json()["status"] == "ok"


def raw_post(server, body):
    """A connection with a request on it, which the test may drop at any moment."""
    content = json.dumps(body).encode()
    head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(head.encode() + content)
    return connection


def read_until(connection, wanted):
    received = b""
    while wanted not in received:
        piece = connection.recv(65536)
        assert piece, received
        received += piece
    return received
