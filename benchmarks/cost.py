"""How long the costliest request within each limit keeps a small one: `python -m benchmarks.cost`.

Each case has a fresh server on loopback. The small request is timed alone, then again and again
while the costly one runs, then alone once more. Other flags go to the server.
"""

import argparse
import json
import re
import socket
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Any

import psutil

from benchmarks.limits import SENTENCE
from tests.servers import REAL_MODEL, Server, peak_mib, serve, wait_until
from treadle import limits
from treadle.frontend.api_request import MAX_ITEMS
from treadle.grammar.json_schema import MAX_OPTIONAL_PROPERTIES

Json = dict[str, Any]

MAX_DELAY = 10
CONTEXT, VOCABULARY, DASHES = 8192, 49152, 1688  # of the model; the last is a token
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SMALL = {"messages": HI, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
WITH_GRAMMAR = SMALL | {"regex": "[a-z ]{500}"}  # which it cannot finish, so it has 16 tokens too


@dataclass
class Case:
    name: str
    path: str
    body: Json
    status: int = 200  # some are read in full, and only then found too long or too slow
    small: Json = field(default_factory=lambda: SMALL)
    seconds: float = 4  # for which it runs; it is sent again whenever it ends sooner
    flags: tuple[object, ...] = ()


def generate(name: str, params: Json, fields: Json | None = None, **options: Any) -> Case:
    params = {"max_new_tokens": None, "ignore_eos": True} | params
    body = {"sampling_params": params, **(fields or {})}
    return Case(
        name, "/generate", body if "input_ids" in body else {"text": "Hi"} | body, **options
    )


def batch_cases() -> Iterator[Case]:
    most, prompts = limits.MAX_N, [f"Prompt {i}" for i in range(limits.MAX_SEQUENCES)]
    yield generate("16,384 prompts of 1 new token", {"max_new_tokens": 1}, {"text": prompts})
    yield generate("16,384 prompts without an end", {}, {"text": prompts, "stream": True})
    rows = [[i + 3] * 255 for i in range(limits.MAX_JSON_VALUES // 257)]
    yield generate("2 million prompt tokens", {"max_new_tokens": 1}, {"input_ids": rows}, seconds=8)
    labels = list(range(limits.MAX_OUTPUT_LOGPROBS // len(prompts)))
    scored = {"query": SENTENCE, "items": prompts, "label_token_ids": labels}
    yield Case("`/v1/score` of 16,384 items", "/v1/score", scored, seconds=8)
    yield Case("`n` 256, streamed chat", CHAT, {"messages": HI, "n": most, "stream": True})
    small_pool = ("--max-total-tokens", 1024)
    yield generate("`n` 256 in a full pool", {"n": most}, flags=small_pool, seconds=8)
    long = {"input_ids": [9000] * (CONTEXT // 2)}
    yield generate("`n` 256 after 4,096 tokens", {"n": most}, long, seconds=20)
    logprobs = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 256}
    whole = {"input_ids": [9000] * (CONTEXT - 1), **logprobs}
    yield generate("The whole context, scored with 256 logprobs", {}, whole, seconds=50)


def sampling_cases() -> Iterator[Case]:
    most = limits.MAX_N
    costly = {"top_p": 0.999, "temperature": 5, "repetition_penalty": 1.1, "n": most}
    bias = dict.fromkeys(range(VOCABULARY), 0.5)
    yield generate("`n` 256, `top_p` and a bias on every token", costly | {"logit_bias": bias})
    logprobs = {"logprobs": True, "top_logprobs": limits.MAX_TOP_LOGPROBS, "ignore_eos": True}
    chat = {"messages": HI, "n": most, "max_tokens": 15, **logprobs}
    yield Case("A million chat logprobs", CHAT, chat, seconds=12)
    widest = {"top_logprobs_num": 256, "token_ids_logprob": list(range(1024)), "stream": True}
    widest |= {"return_logprob": True, "return_text_in_logprobs": True}
    yield generate("A `/generate` stream of 1,280 logprobs a token", {}, widest, seconds=8)
    dashes = {"logit_bias": {DASHES: 100}, "n": most}
    stops = [f"{'-' * (limits.MAX_STOP_CHARS - 4)}x{i:03}" for i in range(limits.MAX_STOPS)]
    yield generate("256 long stops that nearly match", dashes | {"stop": stops})
    patterns = [f"(-|--)+x{i}" for i in range(limits.MAX_STOP_REGEXES)]
    yield generate("16 stop patterns that backtrack", dashes | {"stop_regex": patterns}, status=400)
    own = [{"stop_regex": [f"a{i}" + "[a-z]x?" * 140], "max_new_tokens": 1} for i in range(1024)]
    batch = {"text": ["Hi"] * len(own), "sampling_params": own}
    yield Case("1,024 prompts with a stop pattern each", "/generate", batch, 400, seconds=8)


def grammar_cases() -> Iterator[Case]:
    ambiguous = {"lark": "start: e\ne: e e | /[a-z ]/", "min_new_tokens": 100, "n": limits.MAX_N}
    yield generate("An ambiguous grammar, `n` 256", ambiguous, small=WITH_GRAMMAR, seconds=8)
    properties = {f"p{i}": {"type": "integer"} for i in range(MAX_OPTIONAL_PROPERTIES)}
    wide = {"json_schema": {"type": "object", "properties": properties}, "n": limits.MAX_N}
    yield generate("1,000 optional properties, `n` 256", wide, small=WITH_GRAMMAR, seconds=8)
    own = [{"regex": f"a{i}[a-z]+"} for i in range(1024)]
    batch = {"text": ["Hi"] * len(own), "sampling_params": own}
    yield Case("1,024 prompts with a new grammar each", "/generate", batch, small=WITH_GRAMMAR)


def body_cases() -> Iterator[Case]:
    text = SENTENCE * (limits.MAX_BODY_BYTES // len(SENTENCE) - 10)
    yield generate("A prompt of 16 MiB", {}, {"text": text}, status=400)
    yield generate("2 million ids in a prompt", {}, {"input_ids": [9] * 2_000_000}, status=400)
    unknown = dict.fromkeys(map(str, range(limits.MAX_JSON_OBJECTS - 20)), 1)
    yield generate("262,000 unknown fields", {"max_new_tokens": 1}, unknown)
    custom = {"custom_params": {"a": [0] * 2_000_000}, "max_new_tokens": 1}
    yield generate("2 million values in `custom_params`", custom)
    yield Case(
        "`/tokenize` of 4 Mi letters", "/tokenize", {"prompt": "a" * limits.MAX_TOKENIZE_CHARS}
    )
    ids = [9000] * limits.MAX_DETOKENIZE_TOKENS
    yield Case("`/detokenize` of a million ids", "/detokenize", {"tokens": ids})
    turns = [
        {"role": role, "content": SENTENCE} for role in ("user", "assistant") * (MAX_ITEMS // 2)
    ]
    yield Case("16,384 messages, counted", "/v1/messages/count_tokens", {"messages": turns})
    tools = [{"name": f"f{i}", "description": SENTENCE * 12} for i in range(MAX_ITEMS)]
    chat = {"messages": HI, "tools": [{"function": tool} for tool in tools]}
    yield Case("16,384 tools", CHAT, chat | {"tool_choice": "required"}, status=400)
    members = [{"type": "function", "name": f"f{i}"} for i in range(4000)]
    space = {"type": "namespace", "name": "n", "description": "a" * 500_000, "tools": members}
    body = {"input": "Hi", "tools": [space]}
    yield Case("A namespace of 500 kB and 4,000 functions", "/v1/responses", body, status=400)


class CostlyClient(threading.Thread):
    """Sends a case's request, and again when it ends, until it is stopped."""

    def __init__(self, server: Server, case: Case) -> None:
        super().__init__()
        self.statuses: set[int] = set()
        self._link = HTTPConnection("127.0.0.1", server.port)
        self._request = "POST", case.path, json.dumps(case.body, separators=(",", ":")).encode()
        self._is_stopped = False

    def run(self) -> None:
        with closing(self._link), suppress(OSError, HTTPException):
            while not self._is_stopped:
                self._link.request(*self._request)
                reply = self._link.getresponse()
                self.statuses.add(reply.status)
                while reply.read(2**20):
                    pass

    def stop(self) -> None:
        self._is_stopped = True
        if connection := self._link.sock:
            connection.shutdown(socket.SHUT_RDWR)
        self.join()


def small_seconds(server: Server, body: Json) -> float:
    time.sleep(0.2)  # so that it meets the steps that the costly request takes alone
    start = time.perf_counter()
    server.post(CHAT, body).raise_for_status()
    return time.perf_counter() - start


def total_peak_mib(server: Server) -> float:
    main, total = psutil.Process(server.process.pid), 0.0
    for process in (main, *main.children(recursive=True)):
        with suppress(OSError, TypeError):  # a grammar's check has just ended
            total += peak_mib(process.pid)
    return total


def measure(server: Server, case: Case) -> tuple[float, list[float], float]:
    """The small request's seconds alone and beside the costly one, and the MiB that were added."""
    alone = [small_seconds(server, case.small) for _ in range(3)][1:]
    peaks, beside, client = [total_peak_mib(server)], [], CostlyClient(server, case)
    client.start()
    deadline = time.monotonic() + case.seconds
    try:
        while time.monotonic() < deadline:
            beside.append(small_seconds(server, case.small))
            peaks.append(total_peak_mib(server))
    finally:
        client.stop()
    if client.statuses - {200, case.status}:
        raise RuntimeError(f"{case.name}: got {client.statuses}, not {case.status}")
    wait_until(lambda: not server.get("/get_load").json()[0]["num_reqs"])
    alone += [small_seconds(server, case.small) for _ in range(2)]
    return statistics.median(alone), beside, max(peaks) - peaks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cases", default="", help="a pattern to look for in the cases' names")
    args, flags = parser.parse_known_args()
    print("| Costly request | Alone, ms | Median delay | Worst delay | Added MiB |")
    print("|---|---|---|---|---|")
    too_slow = []
    for case in (*batch_cases(), *sampling_cases(), *grammar_cases(), *body_cases()):
        if re.search(args.cases, case.name):
            with serve(REAL_MODEL, *case.flags, *flags) as server:
                alone, beside, mib = measure(server, case)
            median, worst = statistics.median(beside) / alone, max(beside) / alone
            row = f"{1000 * alone:.0f} | {median:.1f} | {worst:.1f} | {mib:.0f}"
            print(f"| {case.name} | {row} |", flush=True)
            too_slow += [case.name] * (worst >= MAX_DELAY)
    if too_slow:
        sys.exit(f"A delay of {MAX_DELAY} times or more beside: {'; '.join(too_slow)}")


if __name__ == "__main__":
    main()
