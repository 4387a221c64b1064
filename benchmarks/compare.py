"""Treadle beside llama.cpp and OpenVINO GenAI: speed, start-up, memory and quality.

It sets the peers up from their packages, which needs an x86-64 Debian machine. Run nothing else.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import engines
from benchmarks.ceiling import Machine
from benchmarks.chart import write_chart
from benchmarks.engines import MODELS, PEERS, PRECISIONS, Engine, prompt_source
from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.workloads import WARM_UP, WORKLOADS, Workload
from treadle.models.model_config import load_model_config

CASES = ("360M:int8", "360M:int4", "360M:16-bit", "135M:int8")
ENGINES = ("Treadle", "llama.cpp", "OpenVINO")
SHORT_REPEATS = 3  # for the workloads of one request
Row = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"default: {' '.join(CASES)}")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/treadle-peers")
    parser.add_argument("--rounds", type=int, default=1, help="times to go round the engines")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--starts", type=int, default=5, help="launches timed, of the first case")
    parser.add_argument("--kl-chunks", type=int, default=4, help="of 512 tokens; 0 skips KL")
    parser.add_argument("--openvino-group", type=int, default=32, help="0: fp32 activations")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    parser.add_argument("--chart", type=Path, help="write the ratios here, as SVG")
    return parser.parse_args()


def launches(
    args: argparse.Namespace, model: str, precision: str
) -> Iterator[tuple[str, Callable[[], Engine], list[str]]]:
    """Each engine with its best settings, and the workloads to run on it."""
    llama = partial(engines.llama_cpp, args.cache, model, precision)
    openvino = partial(engines.OpenVino, args.cache, model, precision, args.openvino_group)
    yield "Treadle", partial(engines.treadle, model, precision), args.workloads
    yield "llama.cpp", llama, [name for name in args.workloads if name != "prefix"]
    if "prefix" in args.workloads:
        yield "llama.cpp", partial(llama, one_slot=True), ["prefix"]
    yield "OpenVINO", openvino, args.workloads


def run_case(args: argparse.Namespace, case: str, machine: Machine) -> list[Row]:
    size, precision = case.split(":")
    model, runs = MODELS[size], []
    for number in range(args.rounds):
        for name, start, workloads in launches(args, model, precision):
            with start() as engine:
                engine.run(WARM_UP, prompt_source(model, -1))
                if name == "Treadle":
                    weight_bytes = engine.post("/server_info")["weight_bytes"]
                for workload in (WORKLOADS[each] for each in workloads):
                    # The same prompts for every engine, and none that its cache has seen.
                    source = prompt_source(
                        model, number * 10 + list(WORKLOADS).index(workload.name) + 2
                    )
                    for _ in range(SHORT_REPEATS if workload.requests == 1 else 1):
                        run = {"engine": name, "workload": workload.name}
                        runs.append(run | engine.run(workload, source))
                        runs[-1] |= {"peak_megabytes": engine.peak_megabytes()}
    config, rows = load_model_config(fetch_metadata(model)), []
    for workload in (WORKLOADS[each] for each in args.workloads):
        own = [run for run in runs if run["workload"] == workload.name]
        seconds = {
            name: statistics.median(run["seconds"][0] for run in own if run["engine"] == name)
            for name in ENGINES
        }
        ours, *peers = seconds.values()
        least = machine.least_seconds(
            workload, config, weight_bytes, quantized=precision != "16-bit"
        )
        rates = {name: amount(workload) / each for name, each in seconds.items()}
        row = {"case": case, "workload": workload.name, "rates": rates, "runs": own}
        rows.append(row | {"ratio": min(peers) / ours, "share_of_ceiling": least / ours})
    return rows


def amount(workload: Workload) -> int:
    """Prompt tokens for prefill, requests for prefix, and else output tokens."""
    per_request = {"prefill": workload.prompt_tokens, "prefix": 1}
    return workload.requests * per_request.get(workload.name, workload.output_tokens)


def print_case(rows: list[Row]) -> None:
    print(f"\n{rows[0]['case']:12}" + "".join(f"{n:>11}" for n in (*ENGINES, "ratio", "ceiling")))
    for row in rows:
        rates = "".join(f"{rate:>11.2f}" for rate in row["rates"].values())
        print(f"{row['workload']:12}{rates}{row['ratio']:>10.2f}x{row['share_of_ceiling']:>11.0%}")
    runs = [run for row in rows for run in row["runs"]]
    peaks = (max(run["peak_megabytes"] for run in runs if run["engine"] == n) for n in ENGINES)
    print(f"{'peak MB':12}" + "".join(f"{peak:>11}" for peak in peaks), flush=True)


def print_startup(args: argparse.Namespace, case: str) -> None:
    size, precision = case.split(":")
    starts = {
        name: start for name, start, _ in reversed([*launches(args, MODELS[size], precision)])
    }
    samples = {name: [] for name in ENGINES}
    for name in ENGINES * args.starts:
        with starts[name]() as engine:
            samples[name].append((engine.startup_seconds, engine.peak_megabytes()))
    for name, each in samples.items():
        seconds, megabytes = map(statistics.median, zip(*each, strict=True))
        print(f"{case} on {name}: first token after {seconds:.2f} s, peak {megabytes:.0f} MB")


def print_quality(args: argparse.Namespace) -> None:
    from benchmarks.quality import Reference  # torch's threads must not be there while timing

    cases = [case.split(":") for case in args.cases if not case.endswith("16-bit")]
    for size in dict.fromkeys(size for size, _ in cases):
        reference = Reference(MODELS[size], args.kl_chunks)
        for precision in (precision for each, precision in cases if each == size):
            ours, our_bytes = reference.treadle(precision)
            theirs, their_bytes = reference.llama_cpp(args.cache, precision)
            print(
                f"KL of {size} {precision}: {ours:.5f} at {our_bytes / 1e6:.0f} MB; llama.cpp "
                f"{PRECISIONS[precision][1]}: {theirs:.5f} at {their_bytes / 1e6:.0f} MB"
            )


def main() -> None:
    args = parse_arguments()
    models = {MODELS[case.partition(":")[0]] for case in args.cases}
    for script in ("setup_llama.sh", "setup_openvino.sh"):
        subprocess.run([PEERS / script, args.cache, *models], check=True)
    machine, rows = Machine.measure(), []
    print(machine, flush=True)
    for case in args.cases if args.workloads else ():
        rows += (case_rows := run_case(args, case, machine))
        print_case(case_rows)
        if args.json:
            args.json.write_text(json.dumps({"machine": vars(machine), "rows": rows}, indent=1))
    if args.starts:
        print_startup(args, args.cases[0])
    if args.chart:
        write_chart(rows, args.chart)
    if args.kl_chunks:
        print_quality(args)


if __name__ == "__main__":
    main()
