"""SIGTERM and Ctrl-C, at any moment of a server's life."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self


class StopSignals:
    """While the model loads there is nothing to drain, so a signal interrupts and is swallowed.

    Python delivers signals to the main thread only: a server in another thread leaves them to
    its program.
    """

    def __init__(self) -> None:
        self._interrupted = False
        self._listener: Callable[[], object] | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def redirect(self, listener: Callable[[], object]) -> None:
        """From now on, call `listener` instead of interrupting."""
        self._listener = listener
        if self._interrupted:  # something caught the interrupt and went on
            listener()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> bool:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        return self._interrupted  # inside an import, it can come out as any kind of error

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._listener is None:
            self._interrupted = True
            if callable(previous := self._previous[signal.Signals(number)]):
                previous(number, frame)  # the command line's sets a deadline for leaving
            raise KeyboardInterrupt
        self._listener()
