"""One model across machines: how their launchers meet, agree on a plan and stop together."""

import hashlib
import json
import logging
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

from treadle.args.checks import split_address
from treadle.args.flags import dashed
from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError, EngineError, TreadleError
from treadle.launch.node_link import Goodbye, Hello, NodeLink, NodeMessage, Ready, Welcome
from treadle.launch.supervisor import Report, Supervisor
from treadle.models.model_config import ModelConfig
from treadle.planner.plan import Plan
from treadle.version import treadle_version

logger = logging.getLogger(__name__)

_SAME_FLAGS = (
    *("nnodes", "tp_size", "pp_size", "dp_size", "quantization", "load_format"),
    *("backend", "device", "dtype", "disable_cuda_graph"),
    *("enable_lora", "lora_paths", "max_loaded_loras", "max_lora_rank", "lora_target_modules"),
)
_SECONDS_FOR_HELLO = 3.0
_SECONDS_BETWEEN_TRIES = 0.2


class Nodes:
    """This launcher's links. When one breaks, or a node fails, every node's supervisor fails."""

    def __init__(self, args: ServerArgs, model: ModelConfig, supervisor: Supervisor) -> None:
        self.stopped: Future[None] = Future()  # node 0 has stopped in an orderly way
        self._args, self._settings = args, _settings(args, model)
        self._address = split_address(args.dist_init_addr)
        self._supervisor = supervisor
        self._links: dict[int, NodeLink] = {}
        self._ready: list[Future[list[Report]]] = []
        self._deadline = time.monotonic() + args.dist_timeout
        links, failure = self._links, supervisor.failure
        failure.add_done_callback(lambda _: _close_links(links, failure))
        supervisor.on_close(lambda: _close_links(links, failure))

    @property
    def own_host(self) -> str:
        """The address at which the other nodes reach this one."""
        return next(iter(self._links.values())).own_host

    def gather(self) -> int:
        """On node 0: wait for the others, and return the memory of the one that has least."""
        memories: list[int] = []
        with self._listen() as listener:
            while missing := [n for n in range(1, self._args.nnodes) if n not in self._links]:
                listener.settimeout(max(self._deadline - time.monotonic(), 0.001))
                try:
                    link = NodeLink(listener.accept()[0])
                except TimeoutError:
                    raise self._too_late(f"node {missing[0]} did not join") from None
                except OSError:  # it hung up at once
                    continue
                if isinstance(hello := link.receive(_SECONDS_FOR_HELLO), Hello):
                    self._admit(link, hello)
                    memories.append(hello.memory_bytes)
                else:
                    link.close()
        return min(memories)

    def welcome(self, plan: Plan) -> tuple[str, int]:
        """On node 0: let the others load. Return the address for the ranks' store."""
        # Bound but not listening, this keeps the port free for the rank that will listen on it.
        holder = socket.socket(socket.AF_INET6 if ":" in self.own_host else socket.AF_INET)
        self._supervisor.on_close(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self.own_host, 0))
        for node, link in sorted(self._links.items()):
            link.send(Welcome(plan, holder.getsockname()[1], self._args.kv_cache_dtype))
            self._ready.append(self._watch(node))
        return self.own_host, holder.getsockname()[1]

    def wait_until_ready(self) -> list[Report]:
        """On node 0: the ready dicts of the other nodes' schedulers."""
        return [info for ready in self._ready for info in self._supervisor.wait_for(ready)]

    def join(self, memory_bytes: int) -> tuple[Welcome, tuple[str, int]]:
        """On another node: return node 0's answer, and the address of the ranks' store."""
        link = self._links[0] = NodeLink(self._connect())
        link.send(Hello(self._args.node_rank, self._settings, memory_bytes))
        answer = link.receive(self._args.dist_timeout + _SECONDS_FOR_HELLO)
        if not isinstance(answer, Welcome):
            raise _error_from(0, answer)
        self._watch(0)
        return answer, (link.peer_host, answer.store_port)

    def report_ready(self, scheduler_infos: list[Report]) -> None:
        self._links[0].send(Ready(scheduler_infos))

    def _listen(self) -> socket.socket:
        try:
            found = socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM)
            family, _, _, _, address = min(found)
            listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"node 0 cannot listen on --dist-init-addr {self._args.dist_init_addr}: {error}"
            ) from None
        logger.info("Waiting for the other nodes at %s, port %d", *listener.getsockname()[:2])
        return listener

    def _connect(self) -> socket.socket:
        logger.info("Waiting for node 0 at %s", self._args.dist_init_addr)
        while True:
            try:
                return socket.create_connection(self._address, _SECONDS_FOR_HELLO)
            except (OSError, UnicodeError) as error:  # even its name may not exist yet
                if time.monotonic() > self._deadline:
                    raise self._too_late(f"node 0 did not answer ({error})") from None
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _too_late(self, what: str) -> EngineError:
        args = self._args
        return EngineError(
            f"{what} at {args.dist_init_addr} within --dist-timeout {args.dist_timeout:g}"
        )

    def _admit(self, link: NodeLink, hello: Hello) -> None:
        node = hello.node_rank
        problems = [
            f"{name} is {own} on node 0 and {hello.settings.get(name)} on node {node}: "
            "make them the same"
            for name, own in self._settings.items()
            if hello.settings.get(name) != own
        ]
        if node in self._links:
            problems.append(f"two nodes have --node-rank {node}: give each its own")
        if problems:
            link.send(Goodbye(problems[0], is_refusal=True))
            link.close()
            raise ConfigError(problems[0])
        self._links[node] = link

    def _watch(self, node: int) -> Future[list[Report]]:
        link, stopped, fail = self._links[node], self.stopped, self._supervisor.fail
        ready: Future[list[Report]] = Future()

        def read() -> None:
            if isinstance(message := link.receive(), Ready):
                ready.set_result(message.scheduler_infos)
                message = link.receive()
            if node == 0 and message == Goodbye():
                stopped.set_result(None)
            else:
                fail(_error_from(node, message))

        threading.Thread(target=read, daemon=True).start()
        return ready


def _close_links(links: dict[int, NodeLink], failure: Future[TreadleError]) -> None:
    error = failure.result() if failure.done() else None
    for link in list(links.values()):
        link.send(Goodbye(str(error), isinstance(error, ConfigError)) if error else Goodbye())
        link.close()


def _error_from(node: int, message: NodeMessage | None) -> TreadleError:
    if not isinstance(message, Goodbye):
        return EngineError(f"node {node} is gone, or the link to it is cut")
    if message.failure is None:
        return EngineError(f"node {node} was stopped")
    return (ConfigError if message.is_refusal else EngineError)(f"node {node}: {message.failure}")


def _settings(args: ServerArgs, model: ModelConfig) -> dict[str, Any]:
    """A model's path may differ between nodes, but not what is in it."""
    config = json.dumps(model.raw, sort_keys=True, default=str).encode()
    return {
        "Treadle's version": treadle_version(),
        "the digest of the model's config": hashlib.sha256(config).hexdigest()[:12],
        **{dashed(name): getattr(args, name) for name in _SAME_FLAGS},
    }
