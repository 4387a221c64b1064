"""What large jobs cost a server of its own on loopback: `python -m benchmarks.limits`.

The model is tiny, so the figures are those of the server and not of the kernels. Each job gets a
row: its processor time, the most memory that it added, and the longest wait for `/health` in it.
"""

import json
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection

import psutil

from tests.servers import Server, peak_mib, serve
from tests.tiny_model import write_tiny_model

Job = Callable[[Server], object]
SENTENCE = "The quick brown fox jumps over the lazy dog, as it did 12 times before. "  # 19 tokens


def post(server: Server, path: str, body: bytes, connections: int = 1) -> int:
    """The same request on each connection, all open at once."""
    with ExitStack() as stack:
        links = [HTTPConnection("127.0.0.1", server.port, timeout=300) for _ in range(connections)]
        for link in links:
            stack.enter_context(closing(link)).request("POST", path, body)
        for reply in (link.getresponse() for link in links):
            while reply.read(2**16):
                pass
    return reply.status


def job(path: str, connections: int = 1, **body: object) -> Job:
    content = json.dumps(body, separators=(",", ":")).encode()
    return partial(post, path=path, body=content, connections=connections)


def jobs() -> Iterator[tuple[str, Job]]:
    def chat(text: str, tokens: int, connections: int = 1) -> Job:
        settings = {"max_tokens": tokens, "stream": True, "ignore_eos": True, "temperature": 0}
        messages = [{"role": "user", "content": text}]
        return job("/v1/chat/completions", connections, messages=messages, **settings)

    for k in (1, 10):
        yield f"prompt of {1900 * k} tokens", chat(SENTENCE * 100 * k, 1)
    for k in (1, 10):
        yield f"output of {500 * k} tokens", chat("Hi", 500 * k)
    for k in (1, 10):
        params = {"max_new_tokens": 500 * k, "ignore_eos": True, "temperature": 0}
        cumulative = job("/generate", text="Hi", sampling_params=params, stream=True)
        yield f"output of {500 * k} tokens, /generate", cumulative
    for k in (1, 10):
        prompts = [f"Prompt {number}" for number in range(1600 * k)]
        params = {"max_new_tokens": 1, "temperature": 0}
        yield f"queue of {len(prompts)}", job("/generate", text=prompts, sampling_params=params)
    for k in (1, 10):
        yield f"{50 * k} open streams", chat("Hi", 32, 50 * k)
    for k in (1, 10):
        yield f"tokenize {0.4 * k:g} MB", job("/tokenize", prompt=SENTENCE * 5555 * k)
    yield "detokenize 1,000,000 ids", job("/detokenize", tokens=[9000] * 10**6)
    yield "15 MB prompt", job("/generate", text=SENTENCE * 210_000)
    yield "5,000,000 lists", job("/generate", text=[[]] * 5 * 10**6)
    yield "250,000 lists", job("/generate", text=[[]] * 250_000)
    yield "250,000 unknown fields", job("/generate", **dict.fromkeys(map(str, range(250_000)), 1))
    yield "2,000,000 ids", job("/generate", input_ids=[9000] * 2 * 10**6)
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 8192]
    yield "16,384 messages", job("/v1/messages/count_tokens", messages=turns)
    scored = {"echo": True, "logprobs": 5, "max_tokens": 0}
    yield "32,000 tokens scored", job("/v1/completions", prompt=[[9000] * 1000] * 32, **scored)


def longest_wait(server: Server, done: threading.Event) -> float:
    """Only time in which the worker ran counts, so that other programs do not show."""
    worker, longest = psutil.Process(server.process.pid), 0.0
    with closing(HTTPConnection("127.0.0.1", server.port)) as link:
        while not done.wait(0.03):
            start, used = time.perf_counter(), sum(worker.cpu_times()[:2])
            link.request("GET", "/health")
            link.getresponse().read()
            waited = min(time.perf_counter() - start, sum(worker.cpu_times()[:2]) - used)
            longest = max(longest, waited)
    return longest


def measure(server: Server, run: Job) -> str:
    worker = psutil.Process(server.process.pid)
    processes = [worker, *server.children().values()]

    def usage() -> tuple[float, float, float]:
        seconds = [sum(process.cpu_times()[:2]) for process in processes]
        return sum(seconds), seconds[0], sum(peak_mib(process.pid) for process in processes)

    before, done = usage(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        wait = thread.submit(longest_wait, server, done)
        try:
            status = run(server)
        finally:
            done.set()
    seconds, own, mib = (after - earlier for after, earlier in zip(usage(), before, strict=True))
    return f"{status} | {seconds:.2f} | {own:.2f} | {mib:.0f} | {1000 * wait.result():.0f}"


def main(wanted: str = "") -> None:
    print("| Job | Status | CPU s | of which the worker | Added MiB | Longest wait, ms |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(folder, max_position_embeddings=32768)
        for name, run in jobs():
            if re.search(wanted, name):
                with serve(model, "--threads", 1) as server:  # afresh, for its peak of memory
                    print(f"| {name} | {measure(server, run)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
