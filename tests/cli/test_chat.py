"""`treadle chat`, through a real pseudo-terminal and through pipes."""

import io
import json
import os
import re
import signal
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import psutil
import pytest

from tests.servers import PATIENCE, is_gone, wait_until
from treadle.cli.main import main

TREADLE = "import sys; from treadle.cli.main import main; sys.exit(main())"
FIGURES = (
    r"[\d,.]+ tokens/s, (\d+) tokens, first after [\d,]+ ms, (\d+) of (\d+) prompt tokens cached"
)
QUESTION = "What is the capital of France? Answer in one short sentence."


@contextmanager
def terminal(*words):
    child = pexpect.spawn(
        sys.executable,
        ["-c", TREADLE, "chat", *map(str, words)],
        env=os.environ | {"TERM": "xterm"},
        encoding="utf-8",
        timeout=PATIENCE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with closing(child):
        child.expect("Ctrl-D or /exit leaves")
        child.expect_exact("> ")
        yield child


def say(child, line):
    """Return the reply, and its tokens, cached tokens and prompt tokens."""
    child.sendline(line)
    child.expect(FIGURES)
    reply, counts = child.before, [int(count) for count in child.match.groups()]
    child.expect_exact("> ")
    return reply, counts


def wait_until_reading(child):
    """Python's line editor misses a signal in the instant before it waits for a key."""
    wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)


def exit_status(child):
    child.expect(pexpect.EOF)
    assert "Traceback" not in child.before
    return child.wait()


def test_a_conversation_with_a_model_that_is_loaded_here(real_model):
    with terminal(real_model, "--temperature", 0, "--max-new-tokens", 12) as child:
        process = psutil.Process(child.pid)
        children = process.children()
        assert not process.net_connections("inet")
        reply, (tokens, cached, first_prompt) = say(child, QUESTION)
        assert "Paris" in reply and cached == 0
        _, (_, cached, prompt) = say(child, "And of Italy?")
        assert prompt > first_prompt + tokens and cached > first_prompt - 16

        child.send("half a thought")
        child.expect_exact("half a thought")
        wait_until_reading(child)
        child.sendintr()
        child.expect_exact("> ")
        child.sendline("/clear")
        child.expect_exact("> ")
        again, (_, _, prompt) = say(child, QUESTION)
        assert "Paris" in again and prompt == first_prompt

        wait_until_reading(child)
        child.sendintr()
        assert exit_status(child) == 130
    assert children and all(map(is_gone, children))


def test_ctrl_c_stops_a_reply_and_an_error_ends_nothing(tiny_server):
    def open_requests():
        return tiny_server.get("/get_load").json()[0]["num_reqs"]

    with terminal("--url", tiny_server.url, "--max-new-tokens", 40, "--temperature", 0) as child:
        tiny_server.post("/pause_generation", {"mode": "in_place"})
        try:
            child.sendline("Go on")
            wait_until(open_requests)
            child.sendintr()
            child.expect("Stopped")
            wait_until(lambda: not open_requests())
        finally:
            tiny_server.post("/continue_generation", {})
        child.expect_exact("> ")
        _, (tokens, _, one_line) = say(child, "one")
        assert tokens == 40

        child.sendline("/clear")
        child.expect_exact("> ")
        _, (_, _, two_lines) = say(child, "\x1b[200~one\rtwo\x1b[201~")  # as a terminal pastes
        assert two_lines == one_line + 2
        child.sendeof()
        assert exit_status(child) == 0


def test_a_conversation_that_outgrows_the_context(tiny_model):
    with terminal(tiny_model, "--context-length", 64, "--temperature", 0) as child:
        _, (tokens, _, prompt) = say(child, "Hello")
        assert prompt + tokens == 64
        child.sendline("More")
        child.expect(r"error: .*64.*/clear starts afresh")
        child.expect_exact("> ")
        child.sendline("/exit")
        assert exit_status(child) == 0


class OtherServer(BaseHTTPRequestHandler):
    """Wants a key, and streams `server.events`."""

    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "other"}]}))

    def do_POST(self):
        self.server.requests.append(
            json.loads(self.rfile.read(int(self.headers["content-length"])))
        )
        self.answer("".join(f"data: {event}\r\n\r\n" for event in self.server.events))

    def answer(self, body):
        self.send_response(200 if self.headers["authorization"] == "Bearer made-up" else 401)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def delta(**fields):
    return json.dumps({"choices": [{"delta": fields}]})


@pytest.fixture
def other(monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "made-up")
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\r\n/etc/hosts is a file\r\n"))
    with HTTPServer(("127.0.0.1", 0), OtherServer) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_piped_lines_are_messages_and_replies_stay_text(other, capsys):
    escapes = "\x1b]0;title\x07[bold]\x9b2J\tok"
    other.events = [delta(reasoning_content="Hm\x1b"), delta(content=escapes), "[DONE]"]
    assert main(["chat", other.url, "--system", "Be brief.", "--max-new-tokens", "5"]) == 0
    out, err = capsys.readouterr()
    assert out == "\\x1b]0;title\\x07[bold]\\x9b2J\tok\n" * 2
    assert "Hm\\x1b\n" in err
    request = other.requests[-1]
    assert (request["model"], request["max_tokens"]) == ("other", 5)
    assert request["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": escapes, "reasoning_content": "Hm\x1b"},
        {"role": "user", "content": "/etc/hosts is a file"},
    ]


def test_commands(other, monkeypatch, capsys):
    lines = "a|/SYSTEM  Be Brief|b|/clear|/sytem x|/clear all|//tmp is full|/system|/no_think"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines.replace("|", "\n")))
    other.events = [delta(content="ok"), "[DONE]"]
    assert main(["chat", other.url, "--system", "First"]) == 0
    assert [[it["content"] for it in request["messages"]] for request in other.requests] == [
        ["First", "a"],
        ["Be Brief", "a", "ok", "b"],
        ["Be Brief", "/tmp is full"],
        ["/tmp is full", "ok", "/no_think"],
    ]
    err = capsys.readouterr().err
    assert "/sytem is not a command" in err and "/clear takes no text" in err


@pytest.mark.parametrize(
    ("events", "flags", "status", "message"),
    [
        ([delta(content="Half")], [], 1, "broke before the reply ended"),
        (['{"error": {"message": "out of\\nluck"}}'], [], 1, "out of luck"),
        (["<html>"], [], 1, "no whole OpenAI-style reply"),
        ([], ["--api-key", "wrong"], 1, "wants a valid key"),
        ([], ["--threads", "2"], 2, "--threads is the server's to set"),
        ([], ["--max-tokens", "2"], 2, "--max-new-tokens limits a reply"),
        ([], ["--temperature", "-1"], 2, "--temperature must be"),
    ],
)
def test_a_failure_is_one_line(other, capsys, events, flags, status, message):
    other.events = events
    assert main(["chat", "--url", other.url, *flags]) == status
    assert re.fullmatch(f"treadle: error: .*{message}.*\n", capsys.readouterr().err)


def test_it_needs_a_model_or_a_url(capsys):
    assert main(["chat"]) == 2
    assert "name a MODEL to load, or a running server with --url" in capsys.readouterr().err
