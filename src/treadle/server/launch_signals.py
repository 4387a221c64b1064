"""SIGTERM and Ctrl-C, at any moment of a server's life."""

import asyncio
import signal
import threading
from types import FrameType
from typing import Any, Self


class StopSignals:
    """The first signal asks for a drain and the second ends it.

    While the model loads there is nothing to drain, so the first one interrupts. Python delivers
    signals to the main thread only: a server in another thread leaves them to its program.
    """

    def __init__(self) -> None:
        self.first = asyncio.Event()
        self.second = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def stop_interrupting(self) -> None:
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> bool:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # An interrupt that lands inside an import can come out as any kind of error.
        return error_type is not None and self.first.is_set() and self._loop is None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._loop is None:
            self._count()
            raise KeyboardInterrupt
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._count)

    def _count(self) -> None:
        (self.second if self.first.is_set() else self.first).set()
