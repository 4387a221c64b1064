"""What every HTTP API shares: reading a body, replying, streaming and noticing a dropped client."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.errors import RequestError
from treadle.server.json_body import parse_object
from treadle.text import limits
from treadle.text.fields import shown, well_formed
from treadle.text.generation import Generation
from treadle.text.tokenizer_manager import TokenizerManager

T = TypeVar("T")
logger = logging.getLogger(__name__)

SSE_DONE = b"data: [DONE]\n\n"
_INLINE_BYTES = 2**16
_MAX_NOTED_FIELDS = 256
_noted_fields: set[str] = set()
_encode = msgspec.json.Encoder().encode


def get_manager(request: Request) -> TokenizerManager:
    manager: TokenizerManager = request.app.state.tokenizer_manager
    return manager


def trace_headers(request: Request) -> dict[str, str]:
    return {k: request.headers[k] for k in ("traceparent", "tracestate") if k in request.headers}


def note_ignored_fields(keys: Iterable[str]) -> None:
    """Log each unknown field once. Clients send many that are meant for other servers."""
    for key in map(shown, keys):
        if len(_noted_fields) >= _MAX_NOTED_FIELDS:
            return
        if key not in _noted_fields:
            _noted_fields.add(key)
            logger.warning("Ignoring the unknown request field %s", key)


async def read_json(request: Request) -> dict[str, Any]:
    """The body as an object, whatever its content type. An empty body is an empty object."""
    body = await _read_body(request)
    return await compute(partial(parse_object, body), is_heavy=len(body) > _INLINE_BYTES)


def has_large_body(request: Request) -> bool:
    size = request.headers.get("content-length", "")
    return not size.isdecimal() or int(size) > _INLINE_BYTES


async def compute(work: Callable[[], T], *, is_heavy: bool) -> T:
    """Heavy work goes to a thread, so that other streams keep moving."""
    return await asyncio.to_thread(work) if is_heavy else work()


def json_response(content: object, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def error_body(error: RequestError) -> dict[str, Any]:
    """OpenAI's shape, which also holds the `error.message` that SGLang's clients read."""
    return {
        "error": {
            "message": well_formed(error.message),
            "type": "server_error" if error.status >= 500 else "invalid_request_error",
            "param": error.param,
            "code": error.code,
        }
    }


def error_response(error: RequestError) -> Response:
    return json_response(error_body(error), error.status)


def sse(data: object, event: str | None = None) -> bytes:
    """One server-sent event."""
    line = b"data: %b\n\n" % _encode(data)
    return b"event: %b\n%b" % (event.encode(), line) if event else line


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client leaves first. The body must have been read."""
    return await _while_connected(request.receive, work)


def _error_events(error: RequestError) -> bytes:
    return sse(error_body(error)) + SSE_DONE


class EventStream(Response):
    """Sends `events`, which are made from `generation`, and closes both however it ends.

    If `events` raises, the stream ends with what `on_error` makes of that.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        generation: Generation,
        events: AsyncGenerator[bytes, None],
        on_error: Callable[[RequestError], bytes] = _error_events,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._generation = generation
        self._events = events
        self._on_error = on_error
        self._sent_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        interval = scope["app"].state.tokenizer_manager.server_args.sse_keepalive_interval
        async with self._generation, aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await _while_connected(receive, self._stream(send, interval))
            except RequestError:  # the client has left
                return

    async def _stream(self, send: Send, keepalive_interval: float) -> None:
        now = asyncio.get_running_loop().time
        self._sent_at = now()
        keepalive = asyncio.create_task(self._keep_alive(send, keepalive_interval))
        last = b""
        try:
            async for chunk in self._events:
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    self._sent_at = now()
        except RequestError as error:
            last = self._on_error(error)
        except Exception:
            logger.exception("A stream failed")
            last = self._on_error(RequestError("internal error; see the server's log", status=500))
        finally:
            keepalive.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send, interval: float) -> None:
        now = asyncio.get_running_loop().time
        comment = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}
        while interval:
            await asyncio.sleep(self._sent_at + interval - now())
            if now() - self._sent_at >= interval:
                await send(comment)
                self._sent_at = now()


def _client_left() -> RequestError:
    return RequestError("the client closed the connection", status=499)


async def _while_connected(receive: Receive, work: Awaitable[T]) -> T:
    # A timeout that has no deadline until the client leaves cancels the work in this very task,
    # so that no result can be lost between two tasks.
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if scope.expired():
            raise _client_left() from None
        raise


async def _read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    _check_body_size(int(declared) if declared.isdecimal() else 0)
    chunks, size, now = [], 0, asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(limits.MAX_STALL_SECONDS) as patience:
            async for chunk in request.stream():
                _check_body_size(size := size + len(chunk))
                chunks.append(chunk)
                patience.reschedule(now() + limits.MAX_STALL_SECONDS)
    except ClientDisconnect:
        raise _client_left() from None
    except TimeoutError:
        problem = f"no more of the request body came for {limits.MAX_STALL_SECONDS} s"
        raise RequestError(problem, status=408) from None
    return b"".join(chunks)


def _check_body_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise RequestError(f"the request body is over {limits.MAX_BODY_BYTES} bytes", status=413)
