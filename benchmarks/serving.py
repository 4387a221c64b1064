"""Treadle alone: latency beside a long prompt, and the cost of the front end."""

import argparse
import asyncio
import time
from typing import Any

import uvloop

import treadle
from benchmarks import engines
from benchmarks.engines import MODELS, prompt_source
from treadle.cli.measure import measure
from treadle.cli.workloads import WORKLOADS, Workload, corpus_text
from treadle.messages import Finish, TokenizedRequest

MODEL = MODELS["360M"]


def latency() -> None:
    """Four streams run, a prompt of 4,096 tokens arrives, and short requests follow it."""
    source = prompt_source(MODEL, 0)
    loads = [
        (0.0, Workload("running streams", 4, 4, 0, 32, 48)),
        (0.5, Workload("long prompt", 1, 1, 0, 4096, 1)),
        (1.5, Workload("short requests", 1, 6, 0, 10, 1)),
    ]

    async def after(delay: float, workload: Workload) -> dict[str, Any]:
        await asyncio.sleep(delay)
        return await measure(engine.client, None, source, workload)

    async def together() -> list[dict[str, Any]]:
        return await asyncio.gather(*(after(*load) for load in loads))

    with engines.treadle(MODEL, "int8") as engine:
        for result in uvloop.run(together()):
            first, between = result["first_token_ms"], result["between_tokens_ms"]
            print(f"{result['name']}: first token {first}, between tokens {between}")


class TimedScheduler(treadle.Scheduler):
    """Prints the share of a request's time that is spent outside the native calls."""

    def check_request(self, request: TokenizedRequest) -> None:
        self.started, self.native_seconds = time.perf_counter(), 0.0
        backend = self._runner._backend
        for name in ("forward", "logits", "sample"):
            setattr(backend, name, self._timed(getattr(type(backend), name).__get__(backend)))

    def on_finish(self, request: TokenizedRequest, output_ids: list[int], finish: Finish) -> None:
        total = time.perf_counter() - self.started
        outside = total - self.native_seconds
        per_step = outside / len(output_ids) * 1e6
        print(f"outside kernels: {per_step:.0f} us a step, {outside / total:.1%}", flush=True)

    def _timed(self, call: Any) -> Any:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = call(*arguments)
            self.native_seconds += time.perf_counter() - start
            return result

        return timed


class TimedEngine(treadle.Engine):
    @staticmethod
    def run_scheduler_process_func(*arguments: Any) -> None:
        treadle.run_scheduler_process(*arguments, scheduler_class=TimedScheduler)


def overhead() -> None:
    single, source = WORKLOADS["single"], prompt_source(MODEL, 0)
    params = {"max_new_tokens": single.output_tokens, "temperature": 0, "ignore_eos": True}
    with TimedEngine(model_path=MODEL, quantization="int8", speculative_algorithm="NONE") as engine:
        for _ in range(3):
            list(engine.generate(None, params, source.prompts(single)[0], stream=True))


def workers() -> None:
    """One prompt of about 7,000 tokens as text, again and again: it is cached, but tokenized."""
    request = {"prompt": corpus_text()[:30_000], "max_tokens": 1, "temperature": 0}

    async def requests_per_second(streams: int = 16, each: int = 12) -> float:
        async def stream() -> None:
            for _ in range(each):
                assert not (await engine.client.request("/v1/completions", request)).problem

        start = time.perf_counter()
        await asyncio.gather(*(stream() for _ in range(streams)))
        return streams * each / (time.perf_counter() - start)

    for count in (1, 2):
        with engines.treadle(MODELS["135M"], "int8", "--tokenizer-worker-num", count) as engine:
            tokens = engine.post("/v1/completions", request)["usage"]["prompt_tokens"]
            rate = uvloop.run(requests_per_second())
            print(f"{count} tokenizer workers: {rate:.1f} requests/s of {tokens} tokens")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (latency, overhead, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
