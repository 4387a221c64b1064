"""Profiles a decode step and a mixed step of the PyTorch back end, with random weights."""

import argparse
import cProfile
import json
import pstats
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import profile

from benchmarks.gpu import QWEN3, QWEN3_5, TEMPERATURE, TINY
from treadle.messages import Sampling, TokenizedRequest
from treadle.runner.interface import Chunk
from treadle.runner.model_runner import ModelRunner
from treadle.units import PAGE_SIZE

MODELS = {"Qwen3-0.6B": QWEN3, "Qwen3.5-0.8B": QWEN3_5}
TINY_SIZES = {name: TINY[name] for name in ("vocab_size", "hidden_size", "intermediate_size")}
TINY_SIZES |= {"num_hidden_layers": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
TABLE_ROWS = 25


def load(config: dict, device: str, requests: int, length: int) -> ModelRunner:
    """A runner with room for this many requests of this length."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return ModelRunner(
            model_path=folder,
            load_format="dummy",
            backend="torch",
            device="cuda:0" if device == "cuda" else "cpu",
            dtype="bfloat16" if device == "cuda" else "float32",
            threads=1,
            num_pages=requests * -(-length // PAGE_SIZE),
            num_state_slots=requests + 1,
            max_running_requests=requests,
        )


def make_steps(
    runner: ModelRunner, vocabulary: int, requests: int, length: int
) -> dict[str, list[Chunk]]:
    """Fill the caches, and return steps that can be run again and again."""
    chance, pages, decodes = random.Random(0), -(-length // PAGE_SIZE), []
    for n in range(requests):
        tokens = chance.choices(range(vocabulary), k=length)
        sampling = Sampling(max_new_tokens=1, temperature=TEMPERATURE, top_p=0.95, seed=n)
        request = TokenizedRequest(
            key=str(n), rid="", reply_to="", input_ids=tokens, sampling=sampling
        )
        runner.add(request)
        table = list(range(n * pages, (n + 1) * pages))
        # A recurrent model saves a prompt's state for the prefix cache.
        prompt = Chunk(request, tokens, 0, length, table, state_slot=n, save_to=requests)
        runner.submit([prompt])()
        decodes.append(Chunk(request, tokens, length - 1, length, table, state_slot=n))
    return {"decode": decodes, "mixed": [*decodes[:-1], prompt]}


def report(runner: ModelRunner, step: list[Chunk], device: str) -> None:
    queued, done = [], []
    for _ in range(9):  # the median leaves out compiling
        start = time.perf_counter()
        wait = runner.submit(step)
        queued.append(time.perf_counter() - start)
        results = wait()
        done.append(time.perf_counter() - start)
    if errors := {result.error for result in results if result.error}:
        raise RuntimeError(f"the step failed: {errors}")
    queued_ms, done_ms = (1000 * statistics.median(times) for times in (queued, done))
    print(f"queued by the host in {queued_ms:.2f} ms, done in {done_ms:.2f} ms")

    with profile() as operations:
        runner.submit(step)()
    order = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    print(operations.key_averages().table(sort_by=order, row_limit=TABLE_ROWS))

    with cProfile.Profile() as python:  # torch.profiler does not see the time between operations
        wait = runner.submit(step)
    wait()
    pstats.Stats(python).strip_dirs().sort_stats("cumulative").print_stats(TABLE_ROWS)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--requests", type=int, default=128)
    add("--length", type=int, help="of each request (default: 1024, or 20 with --tiny)")
    add("--tiny", action="store_true", help="use 4-layer models, to try this script")
    args = parser.parse_args(argv)
    length = args.length if args.length is not None else 20 if args.tiny else 1024
    if args.requests < 2 or length < 2:
        parser.error("--requests and --length must be at least 2")
    if args.device == "cuda" and not torch.cuda.is_available():
        print("PyTorch sees no GPU; --device cpu --tiny tries this script", file=sys.stderr)
        return 2
    for model, config in MODELS.items():
        config = config | TINY_SIZES if args.tiny else config
        runner = load(config, args.device, args.requests, length)
        for kind, step in make_steps(runner, config["vocab_size"], args.requests, length).items():
            tokens = sum(chunk.end - chunk.start for chunk in step)
            print(f"\n== {'tiny ' * args.tiny}{model}, {kind} step of {tokens} tokens")
            report(runner, step, args.device)
        del runner  # before the next one captures its graphs
    return 0


if __name__ == "__main__":
    sys.exit(main())
