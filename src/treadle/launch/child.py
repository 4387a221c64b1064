"""Where every child process starts: `python -m treadle.launch.child NAME ...`.

It runs the function that the launcher sends, and does not outlive the launcher. Pickles come down
the channel, but only JSON goes up.
"""

import gc
import json
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from treadle.errors import TreadleError
from treadle.ipc import Channel, channel_to_parent


class ParentProcess:
    """The launcher, as a child sees it. A hook gets it as `pipe_writer`."""

    def __init__(self, pid: int, channel: Channel, folder: str) -> None:
        self._channel = channel
        self._pid = pid
        self._folder = folder
        self._frames: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, report: dict[str, Any]) -> None:
        """Any thread may call this."""
        self._channel.send(json.dumps(report, default=str).encode())

    def receive(self) -> Any:
        return pickle.loads(self._frames.get())

    def exit(self, status: int) -> NoReturn:
        """Leave at once, whatever other threads do. Orphans clean up for the launcher."""
        if os.getppid() != self._pid:
            shutil.rmtree(self._folder, ignore_errors=True)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(status)

    def _read(self) -> None:
        for frame in self._channel:
            self._frames.put(frame)
        self._watch(interval=0.01)  # a dying process closes its socket a moment before it is gone

    def _watch(self, interval: float = 1.0) -> None:
        # The channel alone would miss it: a fork of the launcher can hold the other end open.
        while os.getppid() == self._pid:
            time.sleep(interval)
        self.exit(1)


def main() -> None:
    # A service manager signals every process at once, but the launcher decides who stops when.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _name, pid, folder = sys.argv[1:4]
    parent = ParentProcess(int(pid), channel_to_parent(), folder)
    gc.set_threshold(50_000)  # imports make much that lives and little garbage
    try:
        parent.receive()(parent)
    except TreadleError as error:
        parent.send({"status": "failed", "type": type(error).__name__, "message": str(error)})
    except BaseException as error:
        kind = "MemoryError" if isinstance(error, MemoryError) else ""
        traceback.print_exc()
        parent.send(
            {"status": "failed", "type": kind, "message": f"{type(error).__name__}: {error}"}
        )
    else:
        parent.exit(0)
    parent.exit(1)


if __name__ == "__main__":
    main()
