"""`treadle serve`."""

from treadle.config.command_line import Parser
from treadle.config.server_args import ServerArgs


def run(argv: list[str]) -> int:
    parser = Parser(
        prog="treadle serve",
        usage="%(prog)s MODEL [flags]",
        description="Serve a model. Every flag also works with underscores.",
    )
    ServerArgs.add_cli_args(parser)
    server_args = ServerArgs.from_cli_args(parser.parse(argv))

    from treadle.server.launch import launch_server

    launch_server(server_args)
    return 0
