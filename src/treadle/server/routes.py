"""The routes of a worker's application, and who may call each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, FastAPI, Request
from fastapi.routing import iter_route_contexts
from starlette.routing import BaseRoute

from treadle.frontend.fields import parse
from treadle.frontend.results import GenerateCall, GenerateRequest
from treadle.server import http, streams

Access = Literal["api", "admin", "open"]


@dataclass(frozen=True)
class Routes:
    """Where a plug-in adds its own: under the API key, under the admin key, or under none."""

    app: FastAPI
    admin: APIRouter = field(default_factory=APIRouter)
    open: APIRouter = field(default_factory=APIRouter)

    async def generate(self, request: Request, body: dict[str, Any]) -> Any:
        """What `/generate` answers to this body, unstreamed. It ends if the client leaves."""
        parsed = parse(GenerateRequest, body)
        if parsed.stream:
            raise parsed.field_error("stream", "cannot be used in Routes.generate")
        call = GenerateCall(parsed, trace_headers=http.trace_headers(request))
        return await streams.while_connected(request, call.run(http.get_manager(request)))


class Route(NamedTuple):
    path: str  # as it was declared, so that it can be a metric's label
    pattern: re.Pattern[str]
    methods: set[str] | None
    access: Access


_UNKNOWN = Route("other", re.compile(""), None, "api")


class RouteTable:
    """It has the router's own patterns in their order, so no spelling gets around a key."""

    def __init__(self) -> None:
        self._routes: list[Route] = []

    def add(self, routes: Sequence[BaseRoute], access: Access) -> None:
        self._routes += [
            Route(route.path or "/", route.path_regex, route.methods, access)
            for route in iter_route_contexts(routes)
            if route.path is not None
        ]

    def find(self, method: str, path: str) -> Route:
        found = [route for route in self._routes if route.pattern.match(path)] or [_UNKNOWN]
        found = [route for route in found if not route.methods or method in route.methods] or found
        # A plug-in may replace an admin route, but that does not open it.
        return next((route for route in found if route.access == "admin"), found[0])
