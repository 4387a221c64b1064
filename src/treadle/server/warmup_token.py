"""How the warm-up proves itself. It comes through the port, which clients can reach by then."""

import secrets

from treadle.args.server_args import ServerArgs

WARMUP_HEADER = "x-treadle-warmup"
WARMUP_TOKEN = secrets.token_hex()  # that of the main process, which tells the workers


def warmup_headers(server_args: ServerArgs) -> dict[str, str]:
    """The headers, or gRPC metadata, that give a request the API key and mark it as warm-up."""
    key = {"authorization": f"Bearer {server_args.api_key}"} if server_args.api_key else {}
    return {WARMUP_HEADER: WARMUP_TOKEN, **key}
