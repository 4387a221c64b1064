"""Who is calling. It stays in the worker: none of it is sent to another process or logged."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True, eq=False)
class Caller:
    """The sender of one HTTP request, gRPC call or call to an `Engine`."""

    headers: dict[str, str] = field(default_factory=dict, repr=False)
    address: str = ""
    is_warmup: bool = False
    state: dict[str, Any] = field(default_factory=dict, repr=False)  # a plug-in's own notes


# Each transport sets it for the task that serves a call, so no API can forget to pass it on.
current_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def joined_headers(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A repeated header is one list, as in HTTP, so that neither value can hide the other."""
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {name: ", ".join(parts) for name, parts in values.items()}
