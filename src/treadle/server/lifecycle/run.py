"""The main process once the model is loaded: open the port, warm up, serve, drain and stop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import uvloop

from treadle.args.server_args import ServerArgs
from treadle.errors import EngineError, TreadleError
from treadle.launch.launcher import Launched
from treadle.launch.supervisor import Child, Supervisor
from treadle.launch.threads import in_daemon_thread
from treadle.server.lifecycle.signals import StopSignals
from treadle.server.lifecycle.summary import listening_line, summary_lines
from treadle.server.lifecycle.worker import Worker
from treadle.server.service import SHUTTING_DOWN

logger = logging.getLogger(__name__)

READY_LINE = "The server is fired up and ready to roll!"  # SGLang's, which scripts wait for
_SECONDS_TO_STOP = 3.5


class Run:
    def __init__(
        self,
        launched: Launched,
        children: list[Child],
        supervisor: Supervisor,
        signals: StopSignals,
        marks: dict[str, float],
    ) -> None:
        self._args = launched.tokenizer_manager.server_args
        self._scheduler_infos = launched.scheduler_infos
        self._local = Worker(launched.tokenizer_manager, launched.template_manager)
        self._children = children
        self._supervisor = supervisor
        self._signals = signals
        self._marks = marks

    def serve(
        self, warm_up: Callable[[ServerArgs], object], callback: Callable[[], object] | None
    ) -> None:
        uvloop.run(self._serve(warm_up, callback))

    async def _serve(
        self, warm_up: Callable[[ServerArgs], object], callback: Callable[[], object] | None
    ) -> None:
        signals = _queue_of(self._signals)
        failure = asyncio.wrap_future(self._supervisor.failure)
        opening = asyncio.create_task(self._open(warm_up, callback))
        await _first_of(failure, signals.get())
        opening.cancel()
        if not failure.done():
            seconds = self._args.drain_timeout
            logger.info("Draining for up to %g s; signal again to stop now", seconds)
            await _first_of(failure, signals.get(), self._on_all("drain"), asyncio.sleep(seconds))
        error = failure.result() if failure.done() else None
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_STOP):
                await self._on_all("stop", str(error or SHUTTING_DOWN))
        if error:
            raise error
        logger.info("Stopped")

    async def _open(
        self, warm_up: Callable[[ServerArgs], object], callback: Callable[[], object] | None
    ) -> None:
        step = "opening the port"
        try:
            await self._on_all("start", self._scheduler_infos)
            self._marks["workers"] = time.monotonic()
            logger.info("%s", listening_line(self._args))
            step = "warm-up"
            if not self._args.skip_server_warmup:
                if not (result := await in_daemon_thread(partial(warm_up, self._args))):
                    raise EngineError(f"execute_warmup_func returned {result!r}")
                self._marks["warm-up"] = time.monotonic()
            await self._on_all("mark_warm")
            for line in (
                *summary_lines(self._args, self._scheduler_infos, self._marks),
                READY_LINE,
            ):
                logger.info("%s", line)
            step = "launch_callback"
            if callback:
                await in_daemon_thread(callback)
        except Exception as error:
            ours = isinstance(error, TreadleError)
            if not ours:
                logger.exception("The cause of the failure in %s:", step)
            reason = str(error) if ours else f"{type(error).__name__}: {error}"
            self._supervisor.fail(EngineError(f"{step} failed: {reason}"))

    async def _on_all(self, method: str, *arguments: object) -> None:
        """Run one of `Worker`'s steps everywhere. If a worker dies in it, the supervisor knows."""
        # A step needs every worker, but a stop must not wait for a dead one.
        children = [child for child in self._children if child.is_alive or method != "stop"]
        remote = [asyncio.wrap_future(child.ask((method, arguments))) for child in children]
        await asyncio.gather(getattr(self._local, method)(*arguments), *remote)


def _queue_of(signals: StopSignals) -> asyncio.Queue[None]:
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[None] = asyncio.Queue()
    signals.redirect(lambda: loop.is_closed() or loop.call_soon_threadsafe(queue.put_nowait, None))
    return queue


async def _first_of(failure: asyncio.Future[TreadleError], *others: Awaitable[Any]) -> None:
    tasks = [asyncio.ensure_future(other) for other in others]
    await asyncio.wait([failure, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
