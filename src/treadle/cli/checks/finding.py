"""One line of the report."""

from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.errors import EngineError, RequestError

Verdict = Literal["ok", "note", "skipped", "failed"]
NO_ROOM = "the context is too short for it"


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    summary: str
    said: str | None = None  # the model's own text
    figures: dict[str, Any] = field(default_factory=dict)


def refused(check: str, error: RequestError) -> Finding:
    """What a request's error means for its check. An engine that has died ends the command."""
    if isinstance(error, EngineError):
        raise error
    if error.code == "context_length_exceeded":
        return Finding(check, "skipped", NO_ROOM)
    return Finding(check, "failed", error.message)
