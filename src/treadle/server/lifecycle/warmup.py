"""The default warm-up: one short request to the server's own port."""

import json
from contextlib import closing

from treadle.args.server_args import ServerArgs
from treadle.errors import EngineError
from treadle.server.port import reachable_host
from treadle.server.warmup_token import warmup_headers


def execute_warmup(server_args: ServerArgs) -> bool:
    """Return True, or raise with the reason. Nothing is compiled, so two steps are enough."""
    if server_args.grpc_mode:
        from treadle.server.grpc.transport import warm_up

        warm_up(server_args)
        return True
    from http.client import HTTPConnection

    body = {"text": "Hello", "sampling_params": {"max_new_tokens": 2, "temperature": 0}}
    host = reachable_host(server_args.host)
    with closing(HTTPConnection(host, server_args.port)) as connection:
        connection.request("POST", "/generate", json.dumps(body), warmup_headers(server_args))
        reply = connection.getresponse()
        content = reply.read().decode(errors="replace")
    if reply.status != 200:
        raise EngineError(f"/generate answered {reply.status}: {content}")
    return True
