"""Blocking work that must not hold up the end of the process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, whose threads are waited for at exit, however long they take."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        except SystemExit as error:  # raised in the event loop, it would skip the orderly stop
            result.set_exception(RuntimeError(f"it called exit({error.code!r})"))

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
