"""What every HTTP API shares: reading a body, replying, streaming and noticing a dropped client."""

import asyncio
import codecs
import json
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.errors import RequestError
from treadle.text.fields import shown, well_formed
from treadle.text.generation import Generation
from treadle.text.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH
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
    return _parse(body) if len(body) <= _INLINE_BYTES else await asyncio.to_thread(_parse, body)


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
    too_large = RequestError(f"the request body is over {MAX_BODY_BYTES} bytes", status=413)
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect:
        raise _client_left() from None
    return b"".join(chunks)


def _parse(body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            content = msgspec.json.decode(body)
        except ValueError:
            content = _parse_leniently(body)
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(content, dict):
        raise RequestError("the request body must be a JSON object")
    if body.count(b"{") + body.count(b"[") > MAX_JSON_DEPTH:
        _check_depth(content)
    return content


def _parse_leniently(body: bytes) -> Any:
    """The slow road, for UTF-16, lone surrogates, and errors that say where the fault is."""
    try:
        content = json.loads(body) if body.strip() else {}
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    return _cleaned(content, "the request body")


def _cleaned(value: Any, name: str, prefix: str = "") -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, list):
        return [_cleaned(item, name, prefix) for item in value]
    if isinstance(value, dict):
        paths = {key: prefix + well_formed(key)[:64] for key in value}
        return {well_formed(k): _cleaned(v, paths[k], f"{paths[k]}.") for k, v in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{name} must be a finite number, not {value}", param=name)
    return value


def _check_depth(content: dict[str, Any]) -> None:
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    if level:
        raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the request body is nested more than {MAX_JSON_DEPTH} deep")
