"""What every gRPC call passes through: the key, the drain, and errors as status codes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

import grpc

from treadle import limits
from treadle.errors import RequestError
from treadle.server.service import Service

_SERVICE = "/sglang.grpc.scheduler.SglangScheduler"
_OPEN = {
    f"{_SERVICE}/HealthCheck",
    *(f"/grpc.health.v1.Health/{method}" for method in ("Check", "List", "Watch")),
}
_ADMIN = {f"{_SERVICE}/Abort", f"{_SERVICE}/FlushCache"}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_MAX_DETAILS_CHARS = 600  # they travel in a header, percent-encoded


class Guard(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Every method is closed unless it is listed as open."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or method in _OPEN:
            return handler

        async def guarded_call(request: Any, context: Any) -> Any:
            async with self._guarded(method, context):
                return await handler.unary_unary(request, context)

        async def guarded_stream(request: Any, context: Any) -> None:
            behaviour = handler.unary_stream or handler.stream_stream
            # Writing here, instead of yielding, lets a dropped call close its generator at once.
            async with self._guarded(method, context), aclosing(behaviour(request, context)) as out:
                async for response in out:
                    await _write(context, response)

        codecs = handler.request_deserializer, handler.response_serializer
        if not handler.response_streaming:
            return grpc.unary_unary_rpc_method_handler(guarded_call, *codecs)
        if handler.request_streaming:
            return grpc.stream_stream_rpc_method_handler(guarded_stream, *codecs)
        return grpc.unary_stream_rpc_method_handler(guarded_stream, *codecs)

    @asynccontextmanager
    async def _guarded(self, method: str, context: Any) -> AsyncIterator[None]:
        try:
            async with AsyncExitStack() as stack:
                metadata = dict(context.invocation_metadata())
                bearer, key = metadata.get("authorization", ""), metadata.get("x-api-key", "")
                self._service.keys.check(bearer.encode(), key.encode(), method in _ADMIN)
                if method not in _ADMIN:  # operators still need those in a drain
                    stack.enter_context(self._service.admit())
                yield
        except RequestError as error:
            other = grpc.StatusCode.INTERNAL if error.status >= 500 else _CODES[400]
            await context.abort(_CODES.get(error.status, other), error.message[:_MAX_DETAILS_CHARS])


async def _write(context: Any, response: Any) -> None:
    """A client that reads nothing would hold its reply in our memory for ever."""
    try:
        async with asyncio.timeout(limits.MAX_STALL_SECONDS):
            await context.write(response)
    except TimeoutError:
        problem = f"none of the reply was read for {limits.MAX_STALL_SECONDS} s"
        raise RequestError(problem, status=408) from None
