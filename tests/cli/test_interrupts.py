"""Ctrl-C while a command imports, downloads, loads or waits for a server."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.servers import PATIENCE, is_gone, wait_until

TREADLE = "import sys; from treadle.cli.main import main; sys.exit(main())"
FLAGS = {
    "serve": ["--port", "0", "--log-level", "error"],
    "chat": [],
    "generate": ["Hello"],
    "check": [],
    "plan": [],
}

# Ctrl-C arrives in the middle of an import, where C extensions and finalizers mangle it.
IN_AN_IMPORT = """
import signal, sys, time

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def plain():
    signal.raise_signal(signal.SIGINT)

def converted():
    try:
        plain()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

def swallowed():
    Finalized()
    time.sleep(600)

class Finder:
    def find_spec(self, name, *_):
        if name == "treadle.args.command_line":
            {manner}()

sys.meta_path.insert(0, Finder())
"""


@contextmanager
def command(*words, folder, prelude="", env=None):
    process = subprocess.Popen(
        [sys.executable, "-c", prelude + TREADLE, *map(str, words)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"TMPDIR": str(folder)} | (env or {}),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def assert_ends_cleanly(process, *statuses):
    assert process.wait(8) in statuses  # the hub client would give up by itself after 10 s
    assert process.stdout.read().strip() == ""


@pytest.fixture
def silent_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        yield listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


class StallingHub(BaseHTTPRequestHandler):
    """Lists one file, and never sends it."""

    def do_GET(self):
        if not self.path.startswith("/api/"):
            self.server.is_stalled.set()
            self.rfile.read(1)  # until the client has gone
            return
        file = {"type": "file", "path": "config.json", "size": 9, "oid": "1" * 40}
        model = {"id": "some/model", "sha": "2" * 40, "siblings": [{"rfilename": file["path"]}]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([file] if "/tree/" in self.path else model).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def stalling_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), StallingHub) as hub:
        hub.url, hub.is_stalled = f"http://127.0.0.1:{hub.server_port}", threading.Event()
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.mark.parametrize("manner", ["plain", "converted", "swallowed"])
def test_during_an_import(manner, tmp_path):
    prelude = IN_AN_IMPORT.format(manner=manner)
    with command("plan", "--help", folder=tmp_path, prelude=prelude) as process:
        assert_ends_cleanly(process, 130)


@pytest.mark.parametrize("name", FLAGS)
def test_during_a_download(name, stalling_hub, tmp_path):
    env = {"HF_ENDPOINT": stalling_hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
    env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with command(name, "some/model", *FLAGS[name], folder=tmp_path, env=env) as process:
        assert stalling_hub.is_stalled.wait(PATIENCE)
        os.killpg(process.pid, signal.SIGINT)
        assert_ends_cleanly(process, 0 if name == "serve" else 130)


@pytest.mark.parametrize("name", ["serve", "chat", "generate"])
def test_while_the_model_loads(name, tiny_model, tmp_path):
    with command(name, tiny_model, *FLAGS[name], folder=tmp_path) as process:
        children = wait_until(psutil.Process(process.pid).children)
        # A child that is stopped before its exec would hold its parent in vfork.
        wait_until(lambda: "treadle.launch.child" in children[0].cmdline())
        children[0].suspend()  # so that the loading cannot end first
        os.killpg(process.pid, signal.SIGINT)
        assert_ends_cleanly(process, 0 if name == "serve" else 130)
    wait_until(lambda: all(map(is_gone, children)) and not any(tmp_path.iterdir()))


@pytest.mark.parametrize("name", ["chat", "bench"])
def test_while_a_server_is_silent(name, silent_server, tmp_path):
    listener, url = silent_server
    with command(name, "--url", url, folder=tmp_path) as process, listener.accept()[0]:
        os.killpg(process.pid, signal.SIGINT)
        assert_ends_cleanly(process, 130)
