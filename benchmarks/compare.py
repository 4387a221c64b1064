"""Treadle beside llama.cpp and OpenVINO GenAI: speed, start-up, memory and quality.

It sets the peers up, which needs an x86-64 machine with cmake and a compiler. Run nothing else.
"""

import argparse
import os
import statistics
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import astuple
from itertools import product
from pathlib import Path

from benchmarks import engines
from benchmarks.ceiling import Machine
from benchmarks.engines import MODELS, PEERS, PRECISIONS
from benchmarks.tuning import (
    QUICK,
    WORKLOADS,
    Contender,
    Entrant,
    Outcome,
    Rates,
    alternate,
    contenders,
    outcome,
    rates_of,
)
from treadle.backends.counting import cache_costs
from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.workloads import Workload
from treadle.models.model_config import load_model_config

CASES = [f"1.7B:{name}" for name in ("int8", "Q8_0", "int4", "Q4_0", "Q4_K_M")]
CASES += ["360M:16-bit", "360M:bfloat16"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"default: {' '.join(CASES)}")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/treadle-peers")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=2, help="of single and prefill")
    parser.add_argument("--starts", type=int, default=5, help="launches timed, of the first case")
    parser.add_argument("--kl-chunks", type=int, default=4, help="of 512 tokens; 0 skips KL")
    parser.add_argument("--openvino-groups", nargs="+", type=int, default=[32, 128, 256])
    parser.add_argument("--llama-batches", nargs="+", type=int, default=[128, 512])
    return parser.parse_args()


def set_up_peers(args: argparse.Namespace) -> None:
    for case in args.cases:
        size, precision = case.split(":")
        subprocess.run([PEERS / "setup_llama.sh", args.cache, MODELS[size]], check=True)
        if weights := PRECISIONS[precision].openvino:
            command = [PEERS / "setup_openvino.sh", args.cache, MODELS[size]]
            subprocess.run(command, check=True, env=os.environ | {"FORMATS": weights})


def ceilings(machine: Machine, case: str, weight_bytes: int, workload: Workload) -> Rates:
    size, precision = case.split(":")
    config, held = load_model_config(fetch_metadata(MODELS[size])), PRECISIONS[precision]
    kv_bytes = cache_costs(config.layer_caches, "cpu", "auto").per_token
    prompts, decoding = machine.least_seconds(
        workload, config, weight_bytes, held, kv_bytes * held.kv_share
    )
    return rates_of(workload, prompts + decoding, prompts)


def print_workload(
    args: argparse.Namespace, cases: list[str], workload: Workload, chosen: dict[str, int]
) -> None:
    """For cases that share their peers. `chosen` has the peers' settings that prefill best."""
    fields = {case: list(contenders(args, case)) for case in cases}
    peers = {peer.key: peer for field in fields.values() for peer in field[1:]}
    outcomes: dict[tuple[str, str, str], list[Outcome]] = defaultdict(list)
    is_quick, machines = workload.name in QUICK, [Machine.measure()]
    with ExitStack() as stack:
        servers = {case: stack.enter_context(f[0].start(0, workload)) for case, f in fields.items()}
        ours = {case: Entrant(servers[case], fields[case][0].model, workload) for case in cases}
        for key, peer in peers.items():
            rivals = {case: ours[case] for case in cases if key in [p.key for p in fields[case]]}
            for setting in peer.settings if is_quick else [chosen.get(key, peer.settings[-1])]:
                with peer.start(setting, workload) as engine:
                    theirs = Entrant(engine, peer.model, workload)
                    alternate(list(rivals.values()), theirs, args.repeats if is_quick else 1)
                machines.append(Machine.measure())
                for case, name in product(rivals, theirs.runs[0]):
                    outcomes[case, name, key].append(outcome(ours[case], theirs, name, setting))
        weights = {case: servers[case].post("/server_info")["weight_bytes"] for case in cases}
    machine = Machine(*map(max, zip(*map(astuple, machines), strict=True)))
    print(machine)
    for (case, name, key), found in outcomes.items():
        least = min(found)
        if name == "prefill":
            chosen[key] = least.setting
        best = max(run[name] for run in ours[case].runs)
        share = best / ceilings(machine, case, weights[case], workload)[name]
        print(
            f"{case:14}{name:13}{least.ours:7.2f} against {least.theirs:7.2f} of {peers[key].name} "
            f"at {least.setting}: {least.ratio:.2f}x; best {best:.2f}, {share:.0%} of the ceiling",
            flush=True,
        )


def print_speeds(args: argparse.Namespace) -> None:
    by_file: dict[tuple[str, str], list[str]] = defaultdict(list)
    for case in args.cases:
        size, precision = case.split(":")
        by_file[size, PRECISIONS[precision].gguf].append(case)
    chosen: dict[str, int] = {}
    for cases, name in product(by_file.values(), args.workloads):
        print_workload(args, cases, WORKLOADS[name], chosen)


def print_startup(args: argparse.Namespace, case: str) -> None:
    """Each engine's first launch is not counted: it fills the caches."""
    samples: dict[Contender, list] = {each: [] for each in contenders(args, case)}
    for contender in [*samples] * (args.starts + 1):
        with contender.start(contender.settings[0], WORKLOADS["single"]) as engine:
            samples[contender].append((engine.startup_seconds, engine.peak_megabytes()))
    for contender, (first, *later) in samples.items():
        seconds, megabytes = map(statistics.median, zip(*later, strict=True))
        print(
            f"{case} on {contender.name}: first token after {seconds:.2f} s "
            f"({first[0]:.2f} s at the first launch), peak {megabytes:.0f} MB"
        )


def print_quality(args: argparse.Namespace) -> None:
    from benchmarks.quality import Reference  # torch's threads must not be there while timing

    cases = [case.split(":") for case in args.cases if not case.endswith("16-bit")]
    for size in dict.fromkeys(size for size, _ in cases):
        reference, theirs = Reference(MODELS[size], args.kl_chunks), {}
        for held in (PRECISIONS[precision] for each, precision in cases if each == size):
            file = engines.gguf_path(args.cache, MODELS[size], held.gguf)
            ours, our_bytes = reference.treadle(file if held.reads_gguf else None, held.arithmetic)
            if file not in theirs:
                theirs[file] = reference.llama_cpp(args.cache, file)
            print(
                f"KL of {size} {held.arithmetic or held.gguf}: {ours:.5f} at "
                f"{our_bytes / 1e6:.0f} MB; llama.cpp {held.gguf}: {theirs[file]:.5f} at "
                f"{file.stat().st_size / 1e6:.0f} MB",
                flush=True,
            )


def main() -> None:
    args = parse_arguments()
    set_up_peers(args)
    if args.workloads:
        print_speeds(args)
    if args.starts:
        print_startup(args, args.cases[0])
    if args.kl_chunks:
        print_quality(args)


if __name__ == "__main__":
    main()
