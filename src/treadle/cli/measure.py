"""Running a workload against `/v1/completions`, and the figures that come of it."""

import asyncio
import itertools
import json
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from treadle.cli.http_client import Client, Reply
from treadle.cli.workloads import Prompt, PromptSource, Workload


@dataclass
class _Completion:
    """What one request got. Times are seconds from its start."""

    error: str | None = None
    text_times: list[float] = field(default_factory=list)
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


async def measure(
    client: Client, model: str | None, source: PromptSource, workload: Workload, repeats: int = 1
) -> dict[str, Any]:
    """Rates are the median over the repeats. Latencies are percentiles over all their requests."""
    runs = [await _run(client, model, source, workload) for _ in range(repeats)]
    errors = [each.error for _, completions in runs for each in completions if each.error]
    runs = [(seconds, [each for each in made if not each.error]) for seconds, made in runs]
    done = [each for _, completions in runs for each in completions]

    def per_second(amount: Any) -> float:
        rates = (sum(map(amount, completions)) / seconds for seconds, completions in runs)
        return round(float(statistics.median(rates)), 3)

    gaps = [b - a for each in done for a, b in itertools.pairwise(each.text_times)]
    return asdict(workload) | {
        "seconds": [round(seconds, 3) for seconds, _ in runs],
        "completed": len(done),
        "failed": len(errors),
        "first_error": next(iter(errors), None),
        "ended_early": sum(each.output_tokens < workload.output_tokens for each in done),
        "cached_tokens": sum(each.cached_tokens for each in done),
        "req_s": per_second(lambda each: 1),
        "prompt_tok_s": per_second(lambda each: each.prompt_tokens),
        "output_tok_s": per_second(lambda each: each.output_tokens),
        "first_token_ms": percentiles([each.text_times[0] for each in done]),
        "between_tokens_ms": percentiles(gaps),
        "request_ms": percentiles([each.seconds for each in done]),
    }


def percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    p99 = sorted(seconds)[math.ceil(len(seconds) * 99 / 100) - 1]
    return {"median": round(statistics.median(seconds) * 1000, 2), "p99": round(p99 * 1000, 2)}


async def _run(
    client: Client, model: str | None, source: PromptSource, workload: Workload
) -> tuple[float, list[_Completion]]:
    settings: dict[str, Any] = {"max_tokens": workload.output_tokens, "temperature": 0, "top_k": 1}
    settings |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    settings |= {"model": model} if model else {}
    prompts, arrivals = source.prompts(workload), source.arrivals(workload)
    free_streams = asyncio.Semaphore(workload.streams)

    async def send(prompt: Prompt, arrival: float) -> tuple[float, Reply]:
        await asyncio.sleep(start + arrival - time.perf_counter())
        arrived = time.perf_counter()
        async with free_streams:
            # At a set rate, waiting for a stream is part of the latency: it would hide overload.
            began = arrived if workload.rate else time.perf_counter()
            return began, await client.request("/v1/completions", settings | {"prompt": prompt})

    start = time.perf_counter()
    replies = await asyncio.gather(*map(send, prompts, arrivals))
    seconds = time.perf_counter() - start
    return seconds, [_read_reply(began, reply, workload) for began, reply in replies]


def _read_reply(began: float, reply: Reply, workload: Workload) -> _Completion:
    if reply.problem:
        return _Completion(reply.problem)
    try:
        return _read_stream(began, reply, workload)
    except (AttributeError, LookupError, TypeError, ValueError):
        return _Completion("the reply is not an OpenAI completion stream")


def _read_stream(began: float, reply: Reply, workload: Workload) -> _Completion:
    text_times, finished_at = [], None
    usage: dict[str, Any] = {}
    for moment, event in events_of(reply):
        if event.get("error"):
            return _Completion(f"the stream failed: {json.dumps(event['error'])[:300]}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or []:
            if choice.get("text"):
                text_times.append(moment - began)
            if choice.get("finish_reason"):
                finished_at = moment - began
    if finished_at is None:
        return _Completion("the reply is not a stream that ends with a finish_reason")
    return _Completion(
        text_times=text_times or [finished_at],  # a token need not have text
        seconds=finished_at,
        prompt_tokens=usage.get("prompt_tokens", workload.shared_tokens + workload.prompt_tokens),
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        output_tokens=usage.get("completion_tokens", len(text_times)),
    )


def events_of(reply: Reply) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each server-sent event, with the time at which its last byte came."""
    unfinished = b""
    for moment, piece in reply.pieces:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            name, _, data = line.strip().partition(b":")
            if name == b"data" and data.strip() != b"[DONE]":
                yield moment, json.loads(data.decode(errors="replace"))
