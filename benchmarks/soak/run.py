"""Mixed traffic against a server of its own on loopback: `python -m benchmarks.soak`.

It exits with status 1 unless every request ends exactly once, each whole reply equals that of the
same request run alone, memory stays flat, and the server ends up idle and stops cleanly.
"""

import argparse
import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from statistics import median

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak_traffic import INVALID, Case, Json, essence, make_cases
from tests.servers import PATIENCE, Server, serve, wait_until
from tests.tiny_model import write_tiny_model

# The pool holds just one of the longest requests, so that some are preempted.
SERVER_FLAGS = (
    *("--tokenizer-worker-num", 2, "--enable-metrics", "--threads", 1),
    *("--context-length", 1536, "--max-total-tokens", 1536),
)
MANNERS = {"plain": 25, "stream": 35, "slow": 10, "drop": 12, "hang_up": 3, "half": 3, "bad": 12}
GAUGES = ("num_running_reqs", "num_queue_reqs", "num_used_tokens", "token_usage")
MIB = 2**20


class Client:
    """One user after another. Each of `MANNERS` is a method."""

    def __init__(self, port: int, alone: list[tuple[Case, dict[int, Json]]], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self._port = port
        self._alone = alone
        self._rng = random.Random(seed)

    def run(self, deadline: float, pause: float) -> None:
        while time.monotonic() < deadline and len(self.problems) < 10:
            [manner] = self._rng.choices(list(MANNERS), list(MANNERS.values()))
            self._case, self._expected = self._rng.choice(self._alone)
            self.counts[manner] += 1
            try:
                with closing(HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)) as link:
                    getattr(self, manner)(link)
            except (OSError, HTTPException, ValueError, LookupError) as error:
                self.problems.append(f"{manner} {self._case.path}: {error!r:.600}")
            time.sleep(self._rng.uniform(0, 2 * pause))

    def plain(self, link: HTTPConnection) -> None:
        self._compare(self._admitted(link, stream=False).read(), is_stream=False)

    def stream(self, link: HTTPConnection) -> None:
        self._compare(self._admitted(link, stream=True).read(), is_stream=True)

    def slow(self, link: HTTPConnection) -> None:
        link.sock = socket.socket()
        link.sock.settimeout(PATIENCE)
        link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.sock.connect((link.host, link.port))
        reply, start = self._admitted(link, stream=True), b""
        for _ in range(8):
            time.sleep(self._rng.uniform(0, 0.2))
            start += reply.read(100)
        self._compare(start + reply.read(), is_stream=True)

    def drop(self, link: HTTPConnection) -> None:
        """Leave while the request is queued, in prefill or in decode."""
        with closing(self._admitted(link, stream=True)) as reply:
            reply.read(self._rng.choice((0, 1, 2000)))

    def hang_up(self, link: HTTPConnection) -> None:
        """Leave with no sign of whether the request was admitted."""
        self._send(link, stream=False)
        self.counts["replies perhaps admitted"] += self._case.replies
        time.sleep(self._rng.uniform(0, 0.03))

    def half(self, link: HTTPConnection) -> None:
        link.request("POST", self._case.path, b'{"stream":', {"content-length": "99"})

    def bad(self, link: HTTPConnection) -> None:
        path, body = self._rng.choice(INVALID)
        link.request("POST", path, body)
        reply = link.getresponse()
        if reply.status != 400 or not json.loads(reply.read())["error"]["message"]:
            raise ValueError(f"status {reply.status} for {body[:80]!r}")

    def _send(self, link: HTTPConnection, stream: bool) -> None:
        # Names that never repeat show whatever is kept by name.
        unique = f"{self._rng.getrandbits(64):x}"
        salt = unique if self._rng.random() < 0.2 else None
        body = self._case.body | {"stream": stream, "rid": unique, "cache_salt": salt}
        link.request("POST", self._case.path, json.dumps(body))

    def _admitted(self, link: HTTPConnection, stream: bool):
        self._send(link, stream)
        reply = link.getresponse()
        if reply.status != 200:
            raise ValueError(f"status {reply.status}: {reply.read()!r}")
        self.counts["replies admitted"] += self._case.replies
        return reply

    def _compare(self, raw: bytes, is_stream: bool) -> None:
        if (found := essence(self._case, raw, is_stream)) != self._expected:
            raise ValueError(f"alone it gave {self._expected!r:.250}, and now {found!r:.250}")


def run_alone(server: Server, case: Case) -> dict[int, Json]:
    wait_until(lambda: server.post("/flush_cache").status_code == 200)
    reply = server.request_afresh("POST", case.path, case.body)
    assert reply.status_code == 200, reply.text
    return essence(case, reply.content, is_stream=False)


def scrape(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {s.name.removeprefix("treadle:"): s.value for f in families for s in f.samples}


def run_clients(
    server: Server, clients: list[Client], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Return each process's resident MiB over time."""
    processes = {"main": psutil.Process(server.process.pid), **server.children()}
    samples = defaultdict(list)
    deadline = time.monotonic() + options.seconds
    with ThreadPoolExecutor(len(clients)) as threads:
        runs = [threads.submit(client.run, deadline, options.pause) for client in clients]
        while True:
            for name, process in processes.items():
                with suppress(psutil.Error):  # the clients report a server that died
                    samples[name].append(process.memory_info().rss / MIB)
            if not wait(runs, options.seconds / 100).not_done:
                break
    for run in runs:
        run.result()
    return samples


def check_idle(server: Server, counts: Counter[str], ended_before: float) -> list[str]:
    with suppress(AssertionError):
        wait_until(lambda: not any(scrape(server)[name] for name in GAUGES))
    metrics = scrape(server)
    problems = [f"{name} stays at {metrics[name]}" for name in GAUGES if metrics[name]]
    counts["replies ended"] = int(metrics["num_requests_total"] - ended_before)
    counts["preemptions"] = int(metrics["num_retracted_requests_total"])
    surplus = counts["replies ended"] - counts["replies admitted"]
    if not 0 <= surplus <= counts["replies perhaps admitted"]:
        problems.append(f"the server ended {surplus:+} replies more than it admitted")
    return problems


def check_stop(server: Server) -> list[str]:
    server.process.terminate()
    status = server.wait_for_exit()
    problems = [f"the server exited with status {status}"] if status else []
    _, traceback, rest = server.log().partition("Traceback")
    return [*problems, f"the log has a {traceback}{rest[:2000]}"] if traceback else problems


def quarters(samples: list[float]) -> list[float]:
    size = len(samples) // 4 or 1
    return [round(median(samples[i * size :][:size] or samples), 1) for i in range(4)]


def soak(model: object, options: argparse.Namespace) -> Json:
    with serve(model, *SERVER_FLAGS) as server:
        cases = make_cases(options.cases, options.seed)
        alone = [(case, run_alone(server, case)) for case in cases]
        ended_before = scrape(server)["num_requests_total"]
        clients = [Client(server.port, alone, options.seed + i) for i in range(options.clients)]
        memory = {name: quarters(s) for name, s in run_clients(server, clients, options).items()}
        counts = sum((client.counts for client in clients), Counter())
        problems = [problem for client in clients for problem in client.problems]
        if server.process.poll() is None:
            problems += check_idle(server, counts, ended_before)
        problems += check_stop(server)
    for name, (_, settled, _, last) in memory.items():  # the first quarter fills pools and caches
        if last - settled > options.growth:
            problems.append(f"the {name} process grew from {settled} to {last} MiB")
    return {"counts": dict(counts), "MiB by quarter": memory, "problems": problems}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean rest, in seconds")
    parser.add_argument("--cases", type=int, default=120, help="different valid requests")
    parser.add_argument("--growth", type=float, default=5, help="MiB that a process may gain")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        report = soak(options.model or write_tiny_model(folder), options)
    print(json.dumps(report, indent=2))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
