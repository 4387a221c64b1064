"""The input and output that `generate` and `embed` share."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from treadle.args.command_line import add_option
from treadle.args.user_files import user_path
from treadle.cli.prompt_files import Job, iter_jobs
from treadle.cli.shared_flags import read_config
from treadle.errors import ConfigError


def add_job_flags(group: Any, lines: str) -> None:
    add_option(group, "--input", metavar="FILE", help=f"{lines}; - is standard input")
    add_option(
        group,
        "--input-format",
        type=str.lower,
        choices=("text", "jsonl"),
        help="(default: by the file's name or its start)",
    )
    add_option(group, "--output", metavar="FILE", help="write the results there, as JSON Lines")
    add_option(group, "--resume", action="store_true", help="run only what --output lacks")


def read_job_config(args: argparse.Namespace) -> dict[str, Any]:
    config = read_config(args)
    if _is_model_a_prompt(args, config):
        args.model, args.prompts = None, [args.model, *args.prompts]
    return config


def given_jobs(args: argparse.Namespace) -> Iterator[Job]:
    """Whatever is wrong with the input as a whole is raised at once."""
    if bool(args.prompts) == (args.input is not None):
        raise ConfigError("give prompts either as arguments after MODEL, or with --input FILE")
    if args.prompts and args.input_format:
        raise ConfigError("--input-format does nothing without --input")
    for prompt in args.prompts:
        if re.fullmatch(r"\S{1,200}\.(txt|jsonl?)", prompt) and Path(prompt).is_file():
            raise ConfigError(f"{prompt} is a file: pass it as --input {prompt}")
    if args.prompts:
        return (Job(n, {"prompt": prompt}) for n, prompt in enumerate(args.prompts, start=1))
    jobs = iter_jobs(args.input, args.input_format)
    if not (first := next(jobs, None)):
        raise ConfigError(f"{args.input} holds no prompt")
    if not args.input_format and args.input.lower().endswith((".csv", ".tsv")):
        note(f"{args.input} is not read as a table: each whole line, the header too, is a prompt")
    return chain([first], jobs)


def output_path(args: argparse.Namespace) -> Path | None:
    path = None if args.output in (None, "-") else user_path(args.output)
    with suppress(OSError):
        if args.resume and (path is None or (path.exists() and not path.is_file())):
            raise ConfigError("--resume needs a file to go on from: give --output FILE")
        if path and args.input and path.samefile(user_path(args.input)):
            raise ConfigError(f"--output would overwrite the input, {args.input}")
    return path


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _is_model_a_prompt(args: argparse.Namespace, config: dict[str, Any]) -> bool:
    """Whether the first argument is one, as the model is named elsewhere."""
    if args.model is None or hasattr(args, "model_path"):
        return args.model is not None
    is_prose = len(args.model.split()) > 1 and not os.path.exists(args.model)  # noqa: PTH110
    return "model_path" in config and args.input is None and (is_prose or not args.prompts)
