"""What every gRPC call passes through: the key, the drain, the body budget and status codes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from treadle import limits
from treadle.errors import RequestError
from treadle.server.refusals import as_refusal, log_refusal
from treadle.server.service import Service

logger = logging.getLogger(__name__)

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
    """Every method is closed unless it is listed as open.

    To gRPC each is a stream of bytes both ways, so no message is read or parsed before its checks.
    """

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        serve = partial(self._serve, handler_call_details.method, handler)
        serializer = handler and handler.response_serializer
        return grpc.stream_stream_rpc_method_handler(serve, None, serializer)

    async def _serve(self, method: str, handler: Any, frames: Any, context: Any) -> None:
        address = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        try:
            async with self._service.until_cut_off(), AsyncExitStack() as stack:
                self._admit(method, context, address, stack)
                if handler is None:
                    raise RequestError("there is no such method", status=501)
                messages = _parsed(
                    frames, handler, stack.enter_context(self._service.bodies.claim())
                )
                await self._answer(handler, messages, context)
        except Exception as error:
            if context.done():  # the client has left
                return
            code, message = _status_of(error)
        else:
            return
        # Only now, as gRPC keeps what `abort` raises, and the error's frames hold the request.
        log_refusal(method, address, code.name, message)
        await context.abort(code, message[:_MAX_DETAILS_CHARS])

    def _admit(self, method: str, context: Any, address: str, stack: AsyncExitStack) -> None:
        texts = [pair for pair in context.invocation_metadata() if isinstance(pair[1], str)]
        self._service.identify(texts, address)
        if method not in _OPEN:
            self._service.keys.check(dict(texts), method in _ADMIN)
            if method not in _ADMIN:  # operators still need those in a drain
                stack.enter_context(self._service.admit())

    async def _answer(self, handler: Any, messages: AsyncIterator[Any], context: Any) -> None:
        request: Any = messages
        if not handler.request_streaming:
            async with _patience("the request did not arrive in"):
                request = await anext(messages, None)
            if request is None:
                size = limits.MAX_BODY_BYTES  # gRPC itself has refused one that is larger
                raise RequestError(f"the call has no message of at most {size} bytes")
        if not handler.response_streaming:
            return await _write(context, await handler.unary_unary(request, context))
        behaviour = handler.unary_stream or handler.stream_stream
        # Writing here, instead of yielding, lets a dropped call close its generator at once.
        async with aclosing(behaviour(request, context)) as responses:
            async for response in responses:
                await _write(context, response)


def _status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    if (refusal := as_refusal(error)) is not error:
        logger.error("A call failed", exc_info=error)
    other = grpc.StatusCode.INTERNAL if refusal.status >= 500 else _CODES[400]
    return _CODES.get(refusal.status, other), refusal.message


async def _parsed(
    frames: AsyncIterator[bytes], handler: Any, count: Callable[[int], None]
) -> AsyncIterator[Any]:
    async for frame in frames:
        count(len(frame))
        try:
            yield handler.request_deserializer(frame)
        except DecodeError:
            raise RequestError("the bytes are not a message of this method's type") from None


async def _write(context: Any, response: Any) -> None:
    async with _patience("none of the reply was read for"):
        await context.write(response)


@asynccontextmanager
async def _patience(problem: str) -> AsyncIterator[None]:
    """A client that stalls would hold its request or its reply in our memory for ever."""
    try:
        async with asyncio.timeout(limits.MAX_STALL_SECONDS):
            yield
    except TimeoutError:
        raise RequestError(f"{problem} {limits.MAX_STALL_SECONDS} s", status=408) from None
