"""`treadle embed`."""

import argparse
import asyncio
import sys
from contextlib import nullcontext
from typing import Any

from treadle.args.command_line import Parser, add_option, number
from treadle.args.server_args import ServerArgs
from treadle.args.user_files import user_path
from treadle.backends.cpu.weight_key import sampled
from treadle.checkpoint.model_files import fetch_weights
from treadle.cli import interrupts
from treadle.cli.embed_run import EmbedEngine, EmbedRun
from treadle.cli.job_flags import add_job_flags, given_jobs, note, output_path, read_job_config
from treadle.cli.prompt_files import digest_of, iter_jobs
from treadle.cli.shared_flags import add_engine_flags, read_engine_flags, require_task
from treadle.cli.vector_file import VectorFile

_UNUSED = (
    *("chat_template", "default_chat_template_kwargs", "default_system_prompt"),
    *("parse_chat_markers", "tool_call_parser", "reasoning_parser"),
    *("preferred_sampling_params", "sampling_defaults"),
)
# Beside the model and this command's flags, these change a vector.
_NUMBER_FLAGS = ("revision", "quantization", "dtype", "context_length")


def build_parser() -> Parser:
    parser = Parser(
        prog="treadle embed",
        usage="%(prog)s MODEL [TEXT ...] [flags]",
        description="Embed texts offline. A bad line is reported and the others still run.",
    )
    group = parser.add_argument_group("texts and vectors")
    add_job_flags(group, "a text a line")
    add_option(group, "--prompt-name", metavar="NAME", help="one of the model's prompts")
    add_option(group, "--dimensions", type=number(int), metavar="N", help="keep the first N values")
    add_option(group, "--truncate", action="store_true", help="cut a text that is too long")
    add_option(
        group,
        "--encoding-format",
        type=str.lower,
        choices=("float", "base64"),
        default="float",
        help="base64 is of little-endian float32 (default: float)",
    )
    add_engine_flags(parser, _UNUSED)
    parser.add_argument("prompts", nargs="*", metavar="TEXT", help="text to embed")
    return parser


def run(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    server_args = read_engine_flags(args, read_job_config(args), _UNUSED)
    server_args.allow_auto_truncate |= args.truncate
    jobs = given_jobs(args)
    fields = {"prompt_name": args.prompt_name, "dimensions": args.dimensions}
    require_task(server_args, "embed")
    with VectorFile(args.output) if output_path(args) else nullcontext() as output:
        total = _count(args)
        with EmbedEngine(server_args=server_args) as engine:
            settings = _settings(server_args, fields | {"encoding_format": args.encoding_format})
            if output and args.resume:
                output.read_earlier(settings)
            engine.set_fields(fields, is_base64=args.encoding_format == "base64")
            interrupts.started()
            if output and args.resume:
                output.drop_torn_line()
            elif output:
                output.start_afresh()
            embedding = EmbedRun(engine, settings, output, total)
            try:
                asyncio.run(embedding.run(jobs))
            except KeyboardInterrupt:
                if output and output.is_regular:
                    note(f"the same command with --resume goes on from {output.name}")
                raise
        if output and args.resume:
            output.finish()
            note(f"{embedding.kept} of {embedding.count} texts were done already")
    if embedding.failed:
        print(f"treadle: {embedding.failed} of {embedding.count} texts failed", file=sys.stderr)
    return 1 if embedding.failed else 0


def _settings(server_args: ServerArgs, fields: dict[str, Any]) -> str:
    """A digest that is the same for runs whose vectors compare."""
    model = list(map(sampled, fetch_weights(server_args.model_path, server_args.revision)))
    flags = {name: getattr(server_args, name) for name in _NUMBER_FLAGS}
    return digest_of({"model": model, **flags, **fields})[:8]


def _count(args: argparse.Namespace) -> int | None:
    """For the progress bar. A pipe can be read only once."""
    if args.prompts:
        return len(args.prompts)
    if args.input == "-" or not (sys.stderr.isatty() and user_path(args.input).is_file()):
        return None
    return sum(1 for _ in iter_jobs(args.input, args.input_format))
