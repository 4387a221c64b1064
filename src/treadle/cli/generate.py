"""`treadle generate`."""

import argparse
import asyncio
import dataclasses
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from treadle.cli.offline import SAMPLING_KEYS, OfflineRun, unused_keys
from treadle.cli.prompt_files import Job, read_jobs
from treadle.config.command_line import Parser, add_flags, add_option, number, read_flags
from treadle.config.flags import Flag, flags_of
from treadle.config.server_args import ServerArgs
from treadle.errors import ConfigError, RequestError
from treadle.launch.engine import Engine
from treadle.text.inputs import GenerateInput
from treadle.text.validation import Validator

_SERVER_ONLY = (  # beside the group of that name
    *("served_model_name", "max_queued_requests", "tool_call_parser", "reasoning_parser"),
    *("enable_metrics", "metrics_prefix", "metrics_port"),
)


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
    _add_sampling_flags(parser.add_argument_group("sampling (default: the model's)"))
    flags = [
        dataclasses.replace(flag, help=argparse.SUPPRESS) if _needs_server(flag) else flag
        for flag in flags_of(ServerArgs)
    ]
    add_flags(parser, flags)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="text to continue")
    return parser


def _add_sampling_flags(group: argparse._ArgumentGroup) -> None:
    add_option(
        group, "--max-new-tokens", type=number(int), metavar="N", help="per reply (default: 128)"
    )
    add_option(group, "--temperature", type=float, metavar="X", help="0 is greedy")
    add_option(group, "--top-p", type=float, metavar="X", help="keep this share of probability")
    add_option(group, "--top-k", type=int, metavar="N", help="keep this many tokens")
    add_option(group, "--seed", type=int, metavar="N", help="make the replies repeatable")
    add_option(group, "--stop", action="append", metavar="TEXT", help="a stop string; repeatable")


def run(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    if args.model is not None and hasattr(args, "model_path"):
        args.model, args.prompts = None, [args.model, *args.prompts]
    server_args, sampling, jobs = _server_args(args), _sampling(args), _jobs(args)
    if hasattr(args, "max_tokens") and not args.max_new_tokens:
        print("note: --max-tokens is per step; --max-new-tokens limits a reply", file=sys.stderr)
    if keys := unused_keys(jobs):
        print(f"note: these keys are only copied to the results: {keys}", file=sys.stderr)
    with (
        _output(args) as output,
        Engine(server_args=server_args, num_prompts=len(jobs)) as engine,
    ):
        if output is not sys.stdout and Path(output.name).is_file():
            output.truncate(0)
        as_json = bool(args.json or args.input or args.output)
        offline = OfflineRun(engine, jobs, sampling, output, chat=args.chat, as_json=as_json)
        asyncio.run(offline.run())
    if offline.failed:
        print(f"treadle: {offline.failed} of {len(jobs)} prompts failed", file=sys.stderr)
    return 1 if offline.failed else 0


def _needs_server(flag: Flag) -> bool:
    return flag.group == "server" or flag.field in _SERVER_ONLY


def _server_args(args: argparse.Namespace) -> ServerArgs:
    flags = flags_of(ServerArgs)
    given = read_flags(args, flags)
    for flag in filter(_needs_server, flags):
        if flag.field in given:
            raise ConfigError(f"{flag.name} is for `treadle serve` and would do nothing here")
    return ServerArgs.from_keywords(**{"log_level": "warning"} | given)


def _sampling(args: argparse.Namespace) -> dict[str, object]:
    """The sampling flags, checked before the model loads and not once for each line."""
    sampling = {key: getattr(args, key) for key in SAMPLING_KEYS if getattr(args, key) is not None}
    names = {key: f"--{key.replace('_', '-')}" for key in sampling}
    validator = Validator(vocab_size=1, context_length=1, eos_token_ids=(), sampling_defaults={})
    try:
        validator.options(GenerateInput(sampling_params=sampling, field_names=names))
    except RequestError as error:
        raise ConfigError(error.message) from None
    return sampling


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
    path = Path(args.output).expanduser()
    with suppress(OSError):
        if args.input and path.samefile(Path(args.input).expanduser()):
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
