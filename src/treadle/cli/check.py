"""`treadle check`."""

import dataclasses
import json
import sys

from treadle.args.command_line import Parser, add_option
from treadle.cli.chat_session import as_text
from treadle.cli.checks.finding import Finding
from treadle.cli.checks.identity import BATCH_SIZE, check_identity
from treadle.cli.checks.perplexity import check_perplexity
from treadle.cli.checks.replies import check_replies
from treadle.cli.shared_flags import add_engine_flags, read_config, read_engine_flags, require_task
from treadle.launch.engine import Engine

# The checks bring their own prompts and settings, and name no adapter.
_UNUSED = (
    *("sampling_defaults", "preferred_sampling_params", "allow_auto_truncate"),
    *("parse_chat_markers", "enable_lora", "lora_paths", "max_loaded_loras", "max_lora_rank"),
    "lora_target_modules",
)
_SHOWN_CHARS = 76


def build_parser() -> Parser:
    parser = Parser(
        prog="treadle check",
        usage="%(prog)s MODEL [flags]",
        description="Load a model and test that it works here. The status is 1 if a check fails.",
    )
    group = parser.add_argument_group("check")
    add_option(group, "--json", action="store_true", help="print JSON instead of a table")
    add_engine_flags(parser, _UNUSED)
    return parser


def run(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    server_args = read_engine_flags(args, read_config(args), _UNUSED)
    require_task(server_args, "generate")
    findings = []
    with Engine(server_args=server_args, num_prompts=BATCH_SIZE) as engine:
        planned = engine.server_args
        if not args.json:
            setup = f"{planned.backend} back end, context {planned.context_length:,}"
            print(f"{as_text(server_args.model_path)}: {setup}\n")
        for check in (check_perplexity, check_replies, check_identity):
            for finding in check(engine):
                findings.append(finding)
                if not args.json:
                    print(_row(finding), flush=True)
    failed = [finding.check for finding in findings if finding.verdict == "failed"]
    if args.json:
        report = {
            "model_path": server_args.model_path,
            "backend": planned.backend,
            "context_length": planned.context_length,
            "passed": not failed,
            "checks": list(map(dataclasses.asdict, findings)),
        }
        print(json.dumps(report, indent=2), flush=True)
    if failed:
        print(f"treadle: these checks failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _row(finding: Finding) -> str:
    row = f"{finding.check:16}{finding.verdict:9}{_one_line(finding.summary)}"
    if not (said := _one_line(finding.said or "")):
        return row
    return f"{row}\n{'':25}> {said[:_SHOWN_CHARS]}{'...' * (len(said) > _SHOWN_CHARS)}"


def _one_line(text: str) -> str:
    """A line break in a model's text could pass for another row."""
    return as_text(" ".join(text.split()))
