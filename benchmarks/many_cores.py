"""A model of how well a step uses many cores, from a machine that has few.

Two layers and the head are cut for so many threads, and one core times every task. Those times are
then replayed by the thread pool's rules. Traffic between cores is in the barrier's cost alone.
"""

import argparse
import heapq
import json
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.shapes import SHAPES
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.execution import Pools, Span
from treadle.models.loader import model_builder
from treadle.models.model_config import load_model_config
from treadle.units import PAGE_SIZE

LAYERS = {"Llama-3.1-8B": 32, "Qwen3-30B-A3B": 48}
CONTEXT, REPEATS = 1024, 5
PAGES = list(range(2 * CONTEXT // PAGE_SIZE))


class Loop(NamedTuple):
    name: str  # empty for the serial time between two
    tasks: list[float]  # seconds


def replay(tasks: list[float], threads: int) -> float:
    """The seconds until all are done: each thread takes its own stretch, then others' ends."""
    edges = [len(tasks) * thread // threads for thread in range(threads + 1)]
    stretches = [deque(tasks[edges[i] : edges[i + 1]]) for i in range(threads)]
    free_at = [(0.0, not stretch, thread) for thread, stretch in enumerate(stretches)]
    heapq.heapify(free_at)
    for _ in tasks:
        now, _, thread = heapq.heappop(free_at)
        source = next(filter(None, stretches[thread:] + stretches[:thread]))
        seconds = source.popleft() if source is stretches[thread] else source.pop()
        heapq.heappush(free_at, (now + seconds, not stretches[thread], thread))
    return max(free_at)[0]


def trace(backend: CpuBackend, threads: int, span: Span) -> list[Loop]:
    """A step's loops, with each task's median time."""
    traces = []
    for _ in range(REPEATS):
        backend._cpu.begin_trace(threads)
        backend.forward([span], [len(span.token_ids) - 1])
        backend.logits(0, 1)
        traces.append(backend._cpu.end_trace())
    return [
        Loop(same[0][0], np.median([tasks for _, tasks in same], axis=0).tolist())
        for same in zip(*traces, strict=True)
    ]


def one_layer(step: list[Loop]) -> list[Loop]:
    """From the first attention to the second."""
    first, second = (i for i, loop in enumerate(step) if loop.name == "attention")
    return step[first:second]


def efficiency(
    steps: list[tuple[int, Loop]], threads: int, barrier: float, streaming_cores: float
) -> float:
    """The ideal time over the modelled one. Memory feeds only `streaming_cores` at full speed."""
    ideal = modelled = 0.0
    for times, (name, tasks) in steps:
        least = sum(tasks) / (min(threads, streaming_cores) if name == "multiply" else threads)
        ideal += times * least
        modelled += times * (max(least, replay(tasks, threads)) + barrier * (len(tasks) > 1))
    return ideal / modelled


def print_loops(loops: list[Loop], threads: int) -> None:
    for name, tasks in loops:
        if (seconds := replay(tasks, threads)) >= 1e-6:
            print(
                f"    {name or 'serial':12}{len(tasks):6} pieces {seconds * 1e6:9.1f} µs, "
                f"{sum(tasks) / threads / seconds:4.0%} busy"
            )


def load(name: str, quantization: str) -> CpuBackend:
    with tempfile.TemporaryDirectory() as folder:
        shape = SHAPES[f"{name}, 4 layers"] | {"num_hidden_layers": 2}
        Path(folder, "config.json").write_text(json.dumps(shape))
        config = load_model_config(Path(folder))
        pools = Pools(len(PAGES), kv_dtype="int16")
        backend = CpuBackend(config.layer_caches, pools, 1, quantization)
        backend.load(model_builder(config, folder, load_format="dummy"))
    for start in range(0, CONTEXT, 256):
        backend.forward([Span(list(range(start, start + 256)), start, PAGES)], [])
    return backend


def report(args: argparse.Namespace, name: str, backend: CpuBackend, rows: int) -> None:
    span = Span(list(range(CONTEXT, CONTEXT + rows)), CONTEXT, PAGES)
    for threads in args.threads:
        step = trace(backend, threads, span)
        layer = one_layer(step)
        steps = [(1, loop) for loop in step] + [(LAYERS[name] - 2, loop) for loop in layer]
        barrier, barriers = args.barrier_us / 1e6, sum(len(loop.tasks) > 1 for loop in layer)
        line = f"{name}, {rows} rows, {threads} threads: {barriers} barriers a layer, "
        line += f"{efficiency(steps, threads, barrier, threads):.0%} efficient"
        if rows == 1:
            shared = efficiency(steps, threads, barrier, threads * args.streaming_share)
            line += f"; {shared:.0%} of the shared bandwidth"
        print(line, flush=True)
        if args.loops:
            print_loops(layer, threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64, 128])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--quantization", choices=["int8", "int4"], default="int8")
    parser.add_argument("--barrier-us", type=float, default=3, help="to start and end a loop")
    parser.add_argument(
        "--streaming-share", type=float, default=0.25, help="of the cores that saturate memory"
    )
    parser.add_argument("--loops", action="store_true", help="print every loop")
    args = parser.parse_args()
    for name in LAYERS:
        backend = load(name, args.quantization)
        for rows in args.rows:
            report(args, name, backend, rows)


if __name__ == "__main__":
    main()
