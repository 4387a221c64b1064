"""The HTTP application: every API's routes behind one guard."""

import re
from functools import cache, partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.errors import RequestError
from treadle.server import anthropic, native, openai, operations, page
from treadle.server.guard import Guard
from treadle.server.http import error_response, json_response
from treadle.server.service import Service

API_ROUTERS = (openai.router, native.router, anthropic.router, native.admin_router, page.router)
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False}


def create_app(service: Service) -> ASGIApp:
    """Under `--grpc-mode` it has only health and metrics, for the port beside gRPC's."""
    args = service.server_args
    app = FastAPI(
        title="Treadle",
        docs_url=None,  # those pages load scripts from other sites
        redoc_url=None,
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
        exception_handlers=dict.fromkeys((RequestError, HTTPException, Exception), _handle_error),
    )
    app.openapi = cache(partial(_describe, app))  # type: ignore[method-assign]
    app.state.service = service
    app.state.server_args = args
    app.state.tokenizer_manager = service.tokenizer_manager
    app.state.template_manager = service.template_manager
    app.state.scheduler_infos = service.scheduler_infos
    routers = (*(() if args.grpc_mode else API_ROUTERS), operations.router)
    for router in routers:
        app.include_router(router)

    admin_paths = list(path_patterns(native.admin_router).values())
    guarded: ASGIApp = Guard(app, service, admin_paths, _error_reply)
    if args.allowed_origins:
        guarded = CORSMiddleware(
            guarded, args.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    if service.metrics:
        return _CountReplies(guarded, service, path_patterns(*routers))
    return guarded


def path_patterns(*routers: APIRouter) -> dict[str, re.Pattern[str]]:
    routes = [route for router in routers for route in iter_route_contexts(router.routes)]
    return {route.path: route.path_regex for route in routes if route.path}


def _describe(app: FastAPI) -> dict[str, Any]:
    from treadle.server.openapi import describe

    return describe(app)


def _error_reply(scope: Scope, error: RequestError) -> Response:
    if scope["path"].startswith("/v1/messages"):
        reply = json_response(anthropic.error_body(error), error.status)
    else:
        reply = error_response(error)
    if error.status == 401:
        reply.headers["www-authenticate"] = "Bearer"
    return reply


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return _error_reply(request.scope, error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        reply = _error_reply(request.scope, RequestError(message, status=error.status_code))
        reply.headers.update(error.headers or {})
        return reply
    return _error_reply(
        request.scope, RequestError("internal error; see the server's log", status=500)
    )


class _CountReplies:
    def __init__(
        self, app: ASGIApp, service: Service, endpoints: dict[str, re.Pattern[str]]
    ) -> None:
        self._app = app
        self._service = service
        self._endpoints = endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._count(scope, message["status"])
            await send(message)

        await self._app(scope, receive, send_and_count)

    def _count(self, scope: Scope, status: int) -> None:
        if self._service.metrics and self._service.is_warm:
            path = scope["path"]
            matches = (name for name, pattern in self._endpoints.items() if pattern.match(path))
            self._service.metrics.count_http(next(matches, "other"), scope["method"], status)
