"""Speculation on SmolLM2-1.7B, over plain decoding and beside llama.cpp with the same pair."""

import argparse
import asyncio
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import uvloop

from benchmarks import engines
from benchmarks.engines import MODELS, PEERS, gguf_path
from benchmarks.speculation_tasks import HELD_OUT, TUNING
from treadle.cli.measure import events_of
from treadle.cli.workloads import WORKLOADS

MODEL, DRAFT_MODEL = MODELS["1.7B"], MODELS["135M"]
SETUPS = {
    "plain": ["--speculative-algorithm", "NONE"],
    "default": ["--speculative-algorithm", "NGRAM"],
    "135M": ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model", DRAFT_MODEL],
}


def start(name: str, options: argparse.Namespace) -> engines.HttpEngine:
    if name in SETUPS:
        return engines.treadle(MODEL, options.precision, *SETUPS[name], "--enable-metrics")
    _, most, least_chance = name.split(":")
    large, small = (gguf_path(options.cache, it, "Q8_0") for it in (MODEL, DRAFT_MODEL))
    flags = ["--spec-type", "draft-simple", "-md", small, "--spec-draft-n-max", most]
    flags += ["--spec-draft-p-min", least_chance, "-c", 2048]
    return engines.llama_cpp(options.cache, large, 512, WORKLOADS["single"], *flags)


async def decode(engine: engines.HttpEngine, bodies: list[dict]) -> tuple[float, int, list[str]]:
    """The seconds from the first text to the last, the tokens after the first, and the replies."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    route, replies = "/v1/chat/completions", []
    began = time.perf_counter()
    answers = await asyncio.gather(*(engine.client.request(route, it | streaming) for it in bodies))
    ended, first, tokens = time.perf_counter(), None, 0
    for answer in answers:
        assert not answer.problem, answer.problem
        events = list(events_of(answer))
        deltas = [(at, it["choices"][0]["delta"]) for at, it in events if it.get("choices")]
        texts = [(at, delta["content"]) for at, delta in deltas if delta.get("content")]
        first, tokens = texts[0][0], tokens + events[-1][1]["usage"]["completion_tokens"] - 1
        replies.append("".join(text for _, text in texts))
    return ended - (began if len(bodies) > 1 else first), tokens, replies


def counters(name: str, engine: engines.HttpEngine) -> list[float]:
    """The tokens drafted so far, and those accepted."""
    if name not in SETUPS:
        return [0, 0]
    lines = uvloop.run(engine.client.request("/metrics", None)).body.decode().splitlines()
    names = ("treadle:spec_draft_tokens_total", "treadle:spec_accepted_tokens_total")
    return [next(float(it.split()[-1]) for it in lines if it.startswith(n)) for n in names]


def compare(task: str, batches: list[list[dict]], running: dict[str, engines.HttpEngine]) -> None:
    """The engines take turns at each request, so the host's drift reaches all alike."""
    totals = {name: [0.0, 0] for name in running}
    before = {name: counters(name, engine) for name, engine in running.items()}
    for number, bodies in enumerate(batches):
        for name in running.keys() & SETUPS if not number or bodies[1:] else ():
            # Or it could copy its reply to the same prompt.
            assert not uvloop.run(running[name].client.request("/flush_cache", {})).problem
        replies = set()
        for name, engine in running.items():
            seconds, tokens, texts = uvloop.run(decode(engine, bodies))
            totals[name] = [totals[name][0] + seconds, totals[name][1] + tokens]
            replies |= {tuple(texts)} if name in SETUPS else set()
        assert len(replies) == 1, "speculation changed the output"
    rates = {name: tokens / seconds for name, (seconds, tokens) in totals.items()}
    for name, rate in rates.items():
        now = counters(name, running[name])
        drafted, accepted = (after - old for after, old in zip(now, before[name], strict=True))
        share = f", {accepted / drafted:.0%} of {drafted:.0f} accepted" if drafted else ""
        print(f"{task}, {name}: {rate:.1f} tok/s, {rate / rates['plain']:.2f}x{share}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*HELD_OUT, "16 streams"])
    parser.add_argument(
        "--engines", nargs="+", default=[*SETUPS, "llama.cpp:3:0", "llama.cpp:8:0.6"]
    )
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tuning", action="store_true", help="the prompts that may be tuned on")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/treadle-peers")
    chosen = parser.parse_args()
    tasks = TUNING if chosen.tuning else HELD_OUT
    if set(chosen.engines) - SETUPS.keys():
        subprocess.run([PEERS / "setup_llama.sh", chosen.cache, MODEL, DRAFT_MODEL], check=True)
    with ExitStack() as stack:
        started = {name: stack.enter_context(start(name, chosen)) for name in chosen.engines}
        for each in chosen.tasks:
            if each == "16 streams":
                bodies = [it for name in ("chat", "code", "sampled") for it in tasks[name]]
                own = {name: it for name, it in started.items() if name in SETUPS}
                compare(each, [[it | {"max_tokens": 64} for it in (bodies * 4)[:16]]] * 3, own)
            else:
                compare(each, [[body] for body in tasks[each]], started)
