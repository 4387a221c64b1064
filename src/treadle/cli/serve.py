"""`treadle serve`."""

from treadle.args.command_line import Parser
from treadle.args.server_args import ServerArgs
from treadle.cli import interrupts
from treadle.server.lifecycle.start import launch_server


def build_parser() -> Parser:
    parser = Parser(
        prog="treadle serve",
        usage="%(prog)s MODEL [flags]",
        description="Serve a model. Every flag also works with underscores.",
    )
    ServerArgs.add_cli_args(parser)
    return parser


def run(argv: list[str]) -> int:
    server_args = ServerArgs.from_cli_args(build_parser().parse(argv))
    interrupts.stop_is_success()
    launch_server(server_args)
    return 0
