"""`treadle generate`."""

import argparse
import asyncio
import os
import re
import sys
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from treadle.args.command_line import Parser, add_option
from treadle.args.server_args import ServerArgs
from treadle.args.user_files import user_path
from treadle.cli import interrupts
from treadle.cli.batch_lines import with_checked_ids
from treadle.cli.job_engine import Defaults, JobEngine
from treadle.cli.offline import OfflineRun, Style
from treadle.cli.prompt_files import Job, read_jobs
from treadle.cli.result_file import ResultFile
from treadle.cli.schema_flag import check_schema, read_schema
from treadle.cli.shared_flags import (
    add_engine_flags,
    add_sampling_flags,
    read_config,
    read_engine_flags,
    read_sampling_flags,
)
from treadle.errors import ConfigError
from treadle.frontend.fields import shown
from treadle.text.unicode import well_formed


def build_parser() -> Parser:
    parser = Parser(
        prog="treadle generate",
        usage="%(prog)s MODEL [PROMPT ...] [flags]",
        description="Run prompts offline. A bad line is reported and the others still run.",
    )
    files = parser.add_argument_group("prompts and results")
    add_option(
        files,
        "--input",
        metavar="FILE",
        help="a prompt or a batch request a line; - is standard input",
    )
    add_option(
        files,
        "--input-format",
        type=str.lower,
        choices=("text", "jsonl"),
        help="(default: by the file's name or its start)",
    )
    add_option(files, "--output", metavar="FILE", help="write the results there, as JSON Lines")
    add_option(files, "--resume", action="store_true", help="run only what --output lacks")
    add_option(files, "--json", action="store_true", help="print JSON Lines, as --input does")
    add_option(files, "--chat", action="store_true", help="send each prompt as a user message")
    add_option(files, "--system", metavar="TEXT", help="the system prompt; it implies --chat")
    add_option(files, "--json-schema", metavar="FILE", help="hold replies to it (or inline JSON)")
    add_sampling_flags(parser, default_length="128")
    add_engine_flags(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="text to continue")
    return parser


def run(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    chat = args.chat or args.system is not None  # a config file's system prompt may be for `chat`
    config = read_config(args)
    if _is_model_a_prompt(args, config):
        args.model, args.prompts = None, [args.model, *args.prompts]
    sampling, server_args = read_sampling_flags(args), read_engine_flags(args, config)
    if args.json_schema is not None:
        sampling["json_schema"] = read_schema(args.json_schema)
    defaults = Defaults(sampling, args.system and well_formed(args.system), chat)
    jobs = list(with_checked_ids(_jobs(args)))
    unused = {key for job in jobs for key in defaults.unused_keys(job)}
    _note_keys("these keys are only copied to the results", unused)
    with _output(args) or nullcontext() as output:
        failed = _generate(args, server_args, jobs, defaults, output)
    if failed:
        print(f"treadle: {failed} of {len(jobs)} prompts failed", file=sys.stderr)
    return 1 if failed else 0


def _generate(
    args: argparse.Namespace,
    server_args: ServerArgs,
    jobs: list[Job],
    defaults: Defaults,
    output: ResultFile | None,
) -> int:
    """Return the number of failures."""
    style: Style = "json" if args.json or args.input or args.output else "text"
    if any(job.is_batch_line and not job.error for job in jobs):
        style = "batch"
    finished, others = output.finished(jobs) if output and args.resume else ({}, 0)
    todo = [job for job in jobs if job.line not in finished]
    if args.resume:
        _note(f"{len(finished)} of {len(jobs)} prompts are done already")
    if output and not todo:
        output.keep_only(finished, others)
        return 0
    with JobEngine(server_args=server_args, num_prompts=len(todo)) as engine:
        if "json_schema" in defaults.sampling:
            check_schema(engine, defaults.sampling["json_schema"])
        interrupts.started()
        if output and args.resume:
            output.keep_only(finished, others)
        elif output:
            output.start_afresh()
        offline = OfflineRun(engine, todo, defaults, output.file if output else sys.stdout, style)
        try:
            asyncio.run(offline.run())
        except KeyboardInterrupt:
            if output and output.is_regular:
                _note(f"the same command with --resume goes on from {output.name}")
            raise
    if output and finished:
        kept = [line for line in sorted(finished) for _ in finished[line]]
        output.reorder(kept + offline.line_numbers)
    _note_keys("these fields of the bodies were ignored", offline.ignored)
    if offline.cut_off and "json_schema" in defaults.sampling:
        _note(f"{offline.cut_off} replies were cut off, so raise --max-new-tokens for whole JSON")
    return offline.failed


def _is_model_a_prompt(args: argparse.Namespace, config: dict[str, Any]) -> bool:
    """Whether the first argument is one, as the model is named elsewhere."""
    if args.model is None or hasattr(args, "model_path"):
        return args.model is not None
    is_prose = len(args.model.split()) > 1 and not os.path.exists(args.model)  # noqa: PTH110
    return "model_path" in config and args.input is None and (is_prose or not args.prompts)


def _jobs(args: argparse.Namespace) -> list[Job]:
    if bool(args.prompts) == (args.input is not None):
        raise ConfigError("give prompts either as arguments after MODEL, or with --input FILE")
    if args.prompts and args.input_format:
        raise ConfigError("--input-format does nothing without --input")
    for prompt in args.prompts:
        if re.fullmatch(r"\S{1,200}\.(txt|jsonl?)", prompt) and Path(prompt).is_file():
            raise ConfigError(f"{prompt} is a file: pass it as --input {prompt}")
    if args.prompts:
        return [Job(n, {"prompt": prompt}) for n, prompt in enumerate(args.prompts, start=1)]
    if not (jobs := read_jobs(args.input, args.input_format)):
        raise ConfigError(f"{args.input} holds no prompt")
    if not args.input_format and args.input.lower().endswith((".csv", ".tsv")):
        _note(f"{args.input} is not read as a table: each whole line, the header too, is a prompt")
    return jobs


def _output(args: argparse.Namespace) -> ResultFile | None:
    path = None if args.output in (None, "-") else user_path(args.output)
    with suppress(OSError):
        if args.resume and (path is None or (path.exists() and not path.is_file())):
            raise ConfigError("--resume needs a file to go on from: give --output FILE")
        if path and args.input and path.samefile(user_path(args.input)):
            raise ConfigError(f"--output would overwrite the input, {args.input}")
    return ResultFile(args.output) if path else None


def _note_keys(text: str, keys: Collection[str]) -> None:
    """A key that was meant as a setting must not be dropped in silence."""
    if keys:
        _note(f"{text}: {', '.join(map(shown, sorted(keys)[:20]))}")


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)
