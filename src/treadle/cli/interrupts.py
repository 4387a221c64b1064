"""Ctrl-C before a command has results to save: it ends the process, promptly and in silence.

Python's own handling is not enough there. An interrupt inside an import can be swallowed or come
out as any other error, and one inside a download waits for the download's threads.
"""

import os
import signal
import sys
import threading
from types import FrameType

EXIT_STATUS = 130
_SECONDS_TO_CLEAN_UP = 1.5
_status = EXIT_STATUS


def guard_start() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's `&` ignores it
        signal.signal(signal.SIGINT, _interrupt)


def stop_is_success() -> None:
    """For a server, which Ctrl-C and SIGTERM alike stop with status 0."""
    global _status
    if signal.getsignal(signal.SIGINT) is _interrupt:
        _status = 0
        signal.signal(signal.SIGTERM, _interrupt)


def started() -> None:
    """From here on Ctrl-C is a plain `KeyboardInterrupt`, and cleaning up may take its time."""
    if is_leaving():
        raise KeyboardInterrupt
    if signal.getsignal(signal.SIGINT) is _interrupt:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def is_leaving() -> bool:
    return signal.getsignal(signal.SIGINT) is _leave


def guard_exit(status: int) -> None:
    """From here on a signal ends the process at once, where Python would print a traceback."""
    global _status
    _status = status
    signal.signal(signal.SIGINT, _leave)
    if signal.getsignal(signal.SIGTERM) is _interrupt:
        signal.signal(signal.SIGTERM, _leave)


def _interrupt(number: int, frame: FrameType | None) -> None:
    guard_exit(_status)
    sys.unraisablehook = lambda _: None
    deadline = threading.Timer(_SECONDS_TO_CLEAN_UP, _leave)
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


def _leave(*_: object) -> None:
    os._exit(_status)  # the children notice, remove their sockets and follow
