"""The engines of a comparison, each at the best of its settings."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks import engines
from benchmarks.engines import MODELS, PRECISIONS, Engine, prompt_source
from treadle.cli import workloads
from treadle.cli.workloads import WARM_UP, Workload

WORKLOADS = workloads.WORKLOADS | {"long": Workload("long", 1, 1, 0, 7000, 128)}
_QUICK = ("single", "prefill")  # run at every setting; the others at the one that prefills best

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


class Trials:
    """What a contender has reached so far, at each of its settings."""

    def __init__(self, contender: Contender) -> None:
        self.contender, self.weight_bytes = contender, 0
        self.tried: dict[int, Rates] = {setting: {} for setting in contender.settings}

    def run(self, names: list[str], repeats: int) -> None:
        is_quick, model = names[0] in _QUICK, self.contender.model
        best = max(self.tried, key=lambda setting: self.tried[setting].get("prefill", 0))
        for setting in self.tried if is_quick else [best]:
            with self.contender.start(setting, WORKLOADS[names[0]]) as engine:
                engine.run(WARM_UP, prompt_source(model, -1))
                if self.contender.name == "Treadle":
                    self.weight_bytes = engine.post("/server_info")["weight_bytes"]
                for name in names:
                    times = repeats if is_quick else 1
                    self.tried[setting] |= _median_rates(engine, model, name, times)

    def best(self, name: str) -> float:
        return max(rates.get(name, 0) for rates in self.tried.values())


def rounds(names: list[str]) -> list[list[str]]:
    """The workloads that one launch of an engine runs."""
    quick = [name for name in names if name in _QUICK]
    return [quick] * bool(quick) + [[name] for name in names if name not in _QUICK]


def _median_rates(engine: Engine, model: str, name: str, times: int) -> Rates:
    # The same prompts for every engine, and none that its cache has seen.
    workload, source = WORKLOADS[name], prompt_source(model, list(WORKLOADS).index(name) + 2)
    runs = [engine.run(workload, source) for _ in range(times)]
    seconds = statistics.median(run["seconds"][0] for run in runs)
    first_token = statistics.median(run["first_token_ms"]["median"] for run in runs) / 1000
    return rates_of(workload, seconds, first_token)
