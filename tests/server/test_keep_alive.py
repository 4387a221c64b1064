"""A connection serves the next request, however the one before it went.

Client libraries hide a closed connection by opening another, so these tests hold the socket.
"""

import json
import socket
import subprocess
from http.client import HTTPResponse

import pytest

from tests.servers import PATIENCE, generate_body, serve, wait_until
from treadle.limits import MAX_BODY_BYTES

KEY = "made-up"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
UNREAD = b"x" * 2**20  # more than the server buffers for a handler
SHORT = json.dumps(generate_body()).encode()
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
FAULTY = """
import treadle.limits, treadle.text.tokenizer
treadle.limits.MAX_STALL_SECONDS = 2
treadle.text.tokenizer.Tokenizer.decode = lambda *_, **__: 1 / 0
treadle.launch_server(treadle.ServerArgs.from_argv())
"""


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--threads", 1, "--api-key", KEY, program=("-c", FAULTY)) as server:
        server.client.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def connection(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        yield connection


def request(target, body=b"", *, key=KEY, chunked=False, headers=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    length = "transfer-encoding: chunked" if chunked else f"content-length: {len(body)}"
    head = f"{target} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {key}\r\n{headers}"
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    return f"{head}{length}\r\n\r\n".encode() + body


def read_reply(connection, method=None):
    with HTTPResponse(connection, method=method) as reply:
        reply.begin()
        assert not reply.will_close
        return reply.status, reply.read()


def assert_still_serves(connection):
    connection.sendall(request("POST /generate", generate_body(3)))
    status, body = read_reply(connection)
    assert (status, len(json.loads(body)["output_ids"])) == (200, 3)


@pytest.mark.parametrize(
    ("target", "body", "options", "status"),
    [
        ("POST /generate", generate_body(), {"chunked": True}, 200),
        ("POST /generate", generate_body(), {"headers": "expect: 100-continue\r\n"}, 200),
        ("POST /generate", generate_body(stream=True), {}, 200),
        ("POST /generate", generate_body(), {"headers": H2C}, 200),
        ("POST /generate", generate_body(), {"headers": H2C, "chunked": True}, 200),
        ("POST /generate", b"%b%b" % (b" " * 2**20, SHORT), {"headers": H2C}, 200),
        ("POST /generate", SHORT, {"headers": f"{H2C}expect: 100-continue\r\n"}, 200),
        ("GET /v1/models", b"", {"headers": "connection: upgrade\r\nupgrade: websocket\r\n"}, 200),
        ("POST /v1/chat/completions", CHAT, {}, 200),
        ("POST /v1/messages", CHAT | {"model": "m"}, {}, 200),
        ("POST /v1/responses", {"input": "Hi", "max_output_tokens": 2, "stream": True}, {}, 200),
        ("GET /health", UNREAD, {}, 200),
        ("POST /generate", b"{", {}, 400),
        ("POST /generate", generate_body("many", stream=True), {}, 400),
        ("POST /generate", UNREAD, {"key": "wrong"}, 401),
        ("POST /generate", UNREAD, {"key": "wrong", "chunked": True}, 401),
        ("POST /nowhere", UNREAD, {}, 404),
        ("HEAD /nowhere", b"", {}, 404),
        ("DELETE /v1/models", UNREAD, {}, 405),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_after_a_reply(connection, target, body, options, status):
    connection.sendall(request(target, body, **options))
    assert read_reply(connection, target.split()[0])[0] == status
    assert_still_serves(connection)


def test_requests_to_upgrade_that_come_in_one_piece_are_all_answered(connection):
    asking = request("POST /tokenize", {"prompt": "Hi"}, headers=H2C)
    connection.sendall(asking * 3 + request("GET /health", headers="connection: close\r\n"))
    with connection.makefile("rb") as replies:
        assert replies.read().count(b"HTTP/1.1 200 OK") == 4


def test_curl_asks_for_http2_and_gets_its_answer_over_http1(server):
    command = ["curl", "-sf", "--http2", "--noproxy", "*", "-H", f"x-api-key: {KEY}", "-d", SHORT]
    reply = subprocess.check_output([*command, f"{server.url}/generate"])
    assert len(json.loads(reply)["output_ids"]) == 4
    assert "pgrade" not in server.log()


@pytest.mark.parametrize("chunked", [False, True])
def test_after_a_body_that_is_too_large(connection, chunked):
    connection.sendall(request("POST /generate", b" " * MAX_BODY_BYTES + UNREAD, chunked=chunked))
    assert read_reply(connection)[0] == 413
    assert_still_serves(connection)


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), (KEY, 408)])
def test_the_rest_of_a_refused_body_is_not_taken_for_a_request(connection, key, status):
    rest = request("GET /nowhere")
    connection.sendall(request("POST /generate", b"{" + rest, key=key).removesuffix(rest))
    assert read_reply(connection)[0] == status
    connection.sendall(rest)
    assert_still_serves(connection)


@pytest.mark.parametrize("stream", [False, True])
def test_after_an_aborted_request(server, connection, stream):
    server.post("/pause_generation", {"mode": "in_place"})
    try:
        connection.sendall(request("POST /generate", generate_body(rid="a", stream=stream)))
        wait_until(lambda: server.get("/get_load").json()[0]["num_reqs"])
        server.post("/abort_request", {"rid": "a"})
        assert b'"abort"' in read_reply(connection)[1]
    finally:
        server.post("/continue_generation", {})
    assert_still_serves(connection)


def test_a_client_that_leaves_a_reused_connection_ends_its_request(server, connection):
    assert_still_serves(connection)
    server.post("/pause_generation", {"mode": "in_place"})
    try:
        connection.sendall(request("POST /generate", generate_body()))
        wait_until(lambda: server.get("/get_load").json()[0]["num_reqs"])
        connection.close()
        wait_until(lambda: not server.get("/get_load").json()[0]["num_reqs"])
    finally:
        server.post("/continue_generation", {})


def assert_closes_and_says_so(connection, status):
    with HTTPResponse(connection) as reply:
        reply.begin()
        assert (reply.status, reply.will_close) == (status, True)
        assert json.load(reply)["error"]
    assert connection.recv(1) == b""


def test_a_refusal_of_a_body_that_was_never_sent_closes_it(connection):
    """As curl does, this client waits for `100 Continue`, and sends no body without it."""
    asking = request("POST /generate", UNREAD, key="wrong", headers="Expect: 100-Continue\r\n")
    connection.sendall(asking.removesuffix(UNREAD))
    assert_closes_and_says_so(connection, 401)


def test_an_internal_error_closes_it(connection):
    connection.sendall(request("POST /detokenize", {"tokens": [1]}))
    assert_closes_and_says_so(connection, 500)
