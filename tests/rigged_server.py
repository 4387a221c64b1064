"""A server with every hook in use, as a user's script with no `__main__` guard.

Its flags make things slow or broken, and each hook says in the log that it ran.
"""

import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection

import treadle


@dataclass
class RiggedArgs(treadle.ServerArgs):
    motto: str = ""
    step_seconds: float = 0.0
    hang_in: str = ""
    fail_in: str = ""


def visit(place, args):
    os.write(2, f"visited {place} in {os.getpid()} with motto {args.motto!r}\n".encode())
    if place == args.hang_in:
        time.sleep(600)
    if place == args.fail_in:
        raise RuntimeError(f"rigged to fail in {place}")


class RiggedScheduler(treadle.Scheduler):
    def __init__(self, server_args, *others):
        visit("scheduler", server_args)
        super().__init__(server_args, *others)
        submit = self._runner.submit

        def slow_submit(chunks):
            time.sleep(server_args.step_seconds)
            return submit(chunks)

        self._runner.submit = slow_submit

    def check_request(self, request):
        if request.rid == "crash":
            raise RuntimeError("rigged to crash")


class RiggedDetokenizer(treadle.DetokenizerManager):
    def __init__(self, server_args, port_args):
        visit("detokenizer", server_args)
        super().__init__(server_args, port_args)


class RiggedTokenizerManager(treadle.TokenizerManager):
    def __init__(self, server_args, port_args):
        is_first = port_args.tokenizer_ipc_name.endswith("tokenizer")
        visit("first-worker" if is_first else "other-worker", server_args)
        super().__init__(server_args, port_args)

    async def prepare_request(self, request):
        if request.rid == "who":
            request.rid = str(os.getpid())
        return request


def health_statuses(args):
    """Each on a new connection, so that they come from different workers."""
    statuses = set()
    for _ in range(0 if args.grpc_mode else 20):
        connection = HTTPConnection("127.0.0.1", args.port)
        connection.request("GET", "/health")
        statuses.add(connection.getresponse().status)
        connection.close()
    return sorted(statuses)


def warm_up(args):
    global planned
    planned = args
    visit("warm-up", args)
    print("health during warm-up:", health_statuses(args), file=sys.stderr)
    return args.fail_in != "warm-up-result" and treadle.execute_warmup(args)


def callback():
    print("health at the callback:", health_statuses(planned), file=sys.stderr)
    visit("callback", planned)


treadle.launch_server(
    RiggedArgs.from_argv(),
    partial(treadle.init_tokenizer_manager, tokenizer_manager_class=RiggedTokenizerManager),
    partial(treadle.run_scheduler_process, scheduler_class=RiggedScheduler),
    partial(treadle.run_detokenizer_process, detokenizer_manager_class=RiggedDetokenizer),
    warm_up,
    callback,
)
