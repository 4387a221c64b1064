"""`treadle plan`."""

import dataclasses
import json

from treadle.config import machine
from treadle.config.command_line import Parser, add_option, number
from treadle.config.footprint import GIB, format_bytes
from treadle.config.model_config import load_model_config
from treadle.config.model_files import fetch_metadata
from treadle.config.planner import Plan, make_plan
from treadle.config.server_args import ServerArgs
from treadle.errors import ConfigError, ModelError
from treadle.models.registry import check_supported


def build_parser() -> Parser:
    parser = Parser(
        prog="treadle plan",
        usage="%(prog)s MODEL [flags]",
        description="Show the limits that `treadle serve` would use. No weights are fetched.",
    )
    group = parser.add_argument_group("plan")
    add_option(
        group,
        "--num-prompts",
        type=number(int),
        metavar="N",
        help="plan an offline run of N prompts",
    )
    add_option(
        group,
        "--memory-gb",
        type=number(float),
        metavar="GIB",
        help="plan for a machine with this much memory (default: what is available here)",
    )
    add_option(group, "--json", action="store_true", help="print JSON instead of a table")
    ServerArgs.add_cli_args(parser)
    return parser


def run(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    server_args = ServerArgs.from_cli_args(args)
    model = load_model_config(fetch_metadata(server_args.model_path, server_args.revision))
    memory = int(args.memory_gb * GIB) if args.memory_gb else machine.available_memory()
    try:
        plan = make_plan(server_args, model, memory, args.num_prompts)
    except ConfigError as error:
        if args.memory_gb or "memory" not in str(error):
            raise
        raise ConfigError(f"{error} (--memory-gb plans for another machine)") from None
    try:
        check_supported(model)
    except ModelError as error:  # its sizes are still worth knowing
        plan = dataclasses.replace(plan, notices=(*plan.notices, f"cannot be served: {error}"))

    threads = server_args.threads or machine.default_threads()
    threads_set_by = "--threads" if server_args.threads else "this machine's CPUs"
    if args.json:
        report = {"model_path": server_args.model_path, "threads": threads}
        report |= dataclasses.asdict(plan) | {"set_by": plan.set_by | {"threads": threads_set_by}}
        print(json.dumps(report, indent=2))
        return 0
    print(f"{server_args.model_path}\n\n{'limit':22}{'value':>12}  set by")
    for name, source in plan.set_by.items():
        print(f"{name:22}{getattr(plan, name):>12,}  {source}")
    print(f"{'threads':22}{threads:>12,}  {threads_set_by}\n")
    _print_memory(plan, server_args.quantization or model.dtype)
    for notice in plan.notices:
        print(f"\nnote: {notice}")
    return 0


def _print_memory(plan: Plan, weight_type: str) -> None:
    memory = plan.memory
    unused = memory.available - memory.weights - memory.kv_pool - memory.processes
    for name, size, remark in (
        ("memory", memory.available, "available"),
        ("  weights", memory.weights, weight_type),
        ("  KV pool", memory.kv_pool, f"{memory.kv_per_token:,} bytes a token, taken as it fills"),
        ("  processes", memory.processes, ""),
        ("  left over", unused, ""),
    ):
        print(f"{name:22}{format_bytes(size):>12}  {remark}".rstrip())
