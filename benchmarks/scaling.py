"""Memory and speed of each parallel layout, and the hit rate of each way to choose a replica."""

import argparse
import asyncio
import random
import time

import psutil

import treadle
from benchmarks.engines import MODELS

MIB = 2**20
METHODS = ("cache_aware", "round_robin")
LAYOUTS = ((1, 1, 1), (2, 1, 1), (3, 1, 1), (1, 2, 1), (2, 2, 1), (1, 1, 2))  # TP, PP and DP


def exactly(tokens: int) -> dict[str, object]:
    return {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}


def tokens_per_second(engine: treadle.Engine, requests: int, tokens: int = 48) -> float:
    prompts = [[100 + number] * 8 for number in range(requests)]
    started = time.monotonic()
    engine.generate(input_ids=prompts, sampling_params=exactly(tokens))
    return requests * tokens / (time.monotonic() - started)


def layouts(model: str) -> None:
    for tp, pp, dp in LAYOUTS:
        with treadle.Engine(
            model, tp_size=tp, pp_size=pp, dp_size=dp, speculative_algorithm="NONE"
        ) as engine:
            speeds = [max(tokens_per_second(engine, n) for _ in range(2)) for n in (1, 16)]
            children = psutil.Process().children()
            ranks = [c for c in children if any(w.startswith("scheduler") for w in c.cmdline())]
            print(
                f"TP {tp}, PP {pp}, DP {dp}: weights",
                [round(info["weight_bytes"] / MIB) for info in engine.scheduler_infos],
                "MiB, resident",
                [round(rank.memory_info().rss / MIB) for rank in ranks],
                f"MiB, tokens/s {speeds[0]:.0f} for 1 request and {speeds[1]:.0f} for 16",
            )


async def converse(engine: treadle.Engine, seed: int) -> list[dict[str, int]]:
    """Four turns after an opening of its own, with pauses between them."""
    rng, metas = random.Random(seed), []
    ids = rng.choices(range(100, 40_000), k=128)
    for _ in range(4):
        await asyncio.sleep(rng.uniform(0, 2))
        ids = ids + rng.choices(range(100, 40_000), k=24)
        reply = await engine.async_generate(input_ids=ids, sampling_params=exactly(8))
        ids += reply["output_ids"]
        metas.append(reply["meta_info"])
    return metas


async def routing(model: str) -> None:
    for replicas, method in ((1, "cache_aware"), *((n, m) for n in (2, 4) for m in METHODS)):
        with treadle.Engine(
            model, dp_size=replicas, load_balance_method=method, speculative_algorithm="NONE"
        ) as engine:
            talks = await asyncio.gather(*(converse(engine, seed) for seed in range(12)))
        cached, prompt = (
            sum(meta[key] for talk in talks for meta in talk)
            for key in ("cached_tokens", "prompt_tokens")
        )
        print(f"DP {replicas}, {method}: hit rate {cached / prompt:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["layouts", "routing"])
    parser.add_argument("--model", default=MODELS["135M"])
    arguments = parser.parse_args()
    if arguments.what == "layouts":
        layouts(arguments.model)
    else:
        asyncio.run(routing(arguments.model))
