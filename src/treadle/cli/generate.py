"""`treadle generate`."""

import argparse
import asyncio
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from treadle.args.command_line import Parser, add_option
from treadle.args.user_files import user_path
from treadle.cli import interrupts
from treadle.cli.offline import OfflineRun, unused_keys
from treadle.cli.prompt_files import Job, read_jobs
from treadle.cli.shared_flags import (
    add_engine_flags,
    add_sampling_flags,
    read_engine_flags,
    read_sampling_flags,
)
from treadle.errors import ConfigError
from treadle.launch.engine import Engine

_CHAT_API_ONLY = ("tool_call_parser", "reasoning_parser")


def build_parser() -> Parser:
    parser = Parser(
        prog="treadle generate",
        usage="%(prog)s MODEL [PROMPT ...] [flags]",
        description="Run prompts offline. A bad line is reported and the others still run.",
    )
    files = parser.add_argument_group("prompts and results")
    add_option(files, "--input", metavar="FILE", help="one prompt a line; - is standard input")
    add_option(
        files,
        "--input-format",
        type=str.lower,
        choices=("text", "jsonl"),
        help="(default: by the file's name or its first line)",
    )
    add_option(files, "--output", metavar="FILE", help="write the results there, as JSON Lines")
    add_option(files, "--json", action="store_true", help="print JSON Lines, as --input does")
    add_option(files, "--chat", action="store_true", help="send each prompt as a user message")
    add_sampling_flags(parser, default_length="128")
    add_engine_flags(parser, _CHAT_API_ONLY)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="text to continue")
    return parser


def run(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    if args.model is not None and hasattr(args, "model_path"):
        args.model, args.prompts = None, [args.model, *args.prompts]
    sampling, server_args = read_sampling_flags(args), read_engine_flags(args, _CHAT_API_ONLY)
    jobs = _jobs(args)
    if keys := unused_keys(jobs):
        print(f"note: these keys are only copied to the results: {keys}", file=sys.stderr)
    with (
        _output(args) as output,
        Engine(server_args=server_args, num_prompts=len(jobs)) as engine,
    ):
        interrupts.started()
        if output is not sys.stdout and Path(output.name).is_file():
            output.truncate(0)
        as_json = bool(args.json or args.input or args.output)
        offline = OfflineRun(engine, jobs, sampling, output, chat=args.chat, as_json=as_json)
        asyncio.run(offline.run())
    if offline.failed:
        print(f"treadle: {offline.failed} of {len(jobs)} prompts failed", file=sys.stderr)
    return 1 if offline.failed else 0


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
    return jobs


@contextmanager
def _output(args: argparse.Namespace) -> Iterator[TextIO]:
    """Opened before the model loads, to fail early, and emptied only once it has loaded."""
    if args.output in (None, "-"):
        yield sys.stdout
        return
    path = user_path(args.output)
    with suppress(OSError):
        if args.input and path.samefile(user_path(args.input)):
            raise ConfigError(f"--output would overwrite the input, {args.input}")
    try:
        file = path.open("a", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {args.output}: {error.strerror}") from None
    try:
        yield file
    finally:
        with suppress(OSError):  # each result was flushed, so a full disk is reported already
            file.close()
