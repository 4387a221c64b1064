"""The engines of a comparison, their settings, and how they take turns."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from benchmarks import engines
from benchmarks.engines import MODELS, PRECISIONS, Engine, prompt_source
from treadle.cli import workloads
from treadle.cli.workloads import WARM_UP, Workload

WORKLOADS = workloads.WORKLOADS | {"long": Workload("long", 1, 1, 0, 7000, 128)}
QUICK = ("single", "prefill")  # run at every setting; the others at the one that prefills best

Rates = dict[str, float]


@dataclass(frozen=True)
class Contender:
    name: str
    model: str
    weights: str
    start: Callable[[int, Workload], Engine]  # with one of the settings, for such a workload
    settings: tuple[int, ...] = (0,)

    @property
    def key(self) -> str:
        return f"{self.name} {self.model} {self.weights}"


def contenders(args: argparse.Namespace, case: str) -> Iterator[Contender]:
    size, precision = case.split(":")
    model, held = MODELS[size], PRECISIONS[precision]
    file = engines.gguf_path(args.cache, model, held.gguf)
    ours = file if held.reads_gguf else model
    yield Contender("Treadle", model, precision, lambda *_: engines.treadle(ours, precision))
    llama = partial(engines.llama_cpp, args.cache, file)
    yield Contender("llama.cpp", model, held.gguf, llama, tuple(args.llama_batches))
    if held.openvino:
        openvino = partial(engines.OpenVino, args.cache, model, held.openvino)
        groups = args.openvino_groups if held.is_quantized else [0]
        yield Contender("OpenVINO", model, held.openvino, openvino, tuple(groups))


def rates_of(workload: Workload, seconds: float, first_token_seconds: float) -> Rates:
    """Prompt tokens a second for a prefill, requests for `prefix`, and else output tokens."""
    if workload.name == "long":
        return {
            "long prefill": workload.prompt_tokens / first_token_seconds,
            "long decode": (workload.output_tokens - 1) / (seconds - first_token_seconds),
        }
    each = {"prefill": workload.prompt_tokens, "prefix": 1}.get(workload.name)
    return {workload.name: workload.requests * (each or workload.output_tokens) / seconds}


class Entrant:
    """A running engine, and its rates on each run of one workload."""

    def __init__(self, engine: Engine, model: str, workload: Workload) -> None:
        self._engine, self._workload = engine, workload
        # No prompt comes twice, so none is found in a cache.
        self._source = prompt_source(model, list(WORKLOADS).index(workload.name) + 2)
        self.runs: list[Rates] = []
        engine.run(WARM_UP, prompt_source(model, -1))

    def run(self) -> None:
        result = self._engine.run(self._workload, self._source)
        first_token = result["first_token_ms"]["median"] / 1000
        self.runs.append(rates_of(self._workload, result["seconds"][0], first_token))


class Outcome(NamedTuple):
    """Of one rate, against one peer at one setting."""

    ratio: float
    ours: float
    theirs: float
    setting: int


def alternate(ours: list[Entrant], peer: Entrant, repeats: int) -> None:
    """A shared host's speed drifts, so each of a peer's runs lies between two of Treadle's."""
    for entrant in [each for each in ours if not each.runs] + [peer, *ours] * repeats:
        entrant.run()


def outcome(ours: Entrant, peer: Entrant, name: str, setting: int) -> Outcome:
    """Of the runs that have just alternated."""
    theirs = [run[name] for run in peer.runs]
    around = [run[name] for run in ours.runs[-len(theirs) - 1 :]]
    beside = [statistics.geometric_mean(pair) for pair in pairwise(around)]
    our_rate, their_rate = statistics.median(beside), statistics.median(theirs)
    return Outcome(our_rate / their_rate, our_rate, their_rate, setting)
