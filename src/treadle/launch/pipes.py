"""What a child reports to the launcher. Pickles go down their channel, but only JSON comes up."""

import json
from typing import Any

from treadle import errors
from treadle.ipc import Channel


class PipeWriter:
    """What a hook gets as `pipe_writer`. Any thread may use it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def send(self, report: dict[str, Any]) -> None:
        self._channel.send(json.dumps(report, default=str).encode())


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
