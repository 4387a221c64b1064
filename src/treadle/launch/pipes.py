"""The two private pipes between the launcher and a child.

Pickles go down, and only down. JSON comes up. The end of either pipe means that the
process at its other end is gone.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle import errors

_LENGTH_BYTES = 8


class PipeWriter:
    """Writes whole frames from any thread. A dead reader is noticed elsewhere, not here."""

    def __init__(self, fd: int) -> None:
        self._file = os.fdopen(fd, "wb")
        self._lock = threading.Lock()

    def send(self, report: dict[str, Any]) -> None:
        self.send_bytes(json.dumps(report, default=str).encode())

    def send_bytes(self, frame: bytes) -> None:
        with self._lock, suppress(BrokenPipeError):
            if not self._file.closed:
                self._file.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)
                self._file.flush()

    def close(self) -> None:
        with self._lock, suppress(BrokenPipeError):
            self._file.close()


def read_frames(fd: int) -> Iterator[bytes]:
    """Yield frames until the writer is gone, then close the pipe."""
    with os.fdopen(fd, "rb") as file:
        while len(header := file.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
            length = int.from_bytes(header)
            if len(frame := file.read(length)) == length:
                yield frame


def failure_report(error: BaseException) -> dict[str, Any]:
    if isinstance(error, errors.TreadleError):
        return {"status": "failed", "type": type(error).__name__, "message": str(error)}
    return {"status": "failed", "type": "", "message": f"{type(error).__name__}: {error}"}


def error_from_report(name: str, report: dict[str, Any]) -> errors.TreadleError:
    """What is wrong with the arguments or the model keeps its type across processes."""
    for error_type in (errors.ConfigError, errors.ModelError):
        if report["type"] == error_type.__name__:
            return error_type(report["message"])
    return errors.EngineError(f"the {name} failed: {report['message']}")
