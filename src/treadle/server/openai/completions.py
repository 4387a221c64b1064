"""`/v1/chat/completions` and `/v1/completions`."""

from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing

from fastapi import Request, Response

from treadle.frontend.openai_chat import start_chat_completion
from treadle.frontend.openai_completion import CompletionRequest, start_completion
from treadle.frontend.openai_reply import OpenAIReply
from treadle.frontend.openai_request import ChatCompletionRequest
from treadle.server import http, streams


@http.with_body
async def create_chat_completion(request: Request, body: ChatCompletionRequest) -> Response:
    manager, templates = http.get_manager(request), request.app.state.template_manager
    caller, is_large = {"trace_headers": http.trace_headers(request)}, http.has_large_body(request)
    starting = start_chat_completion(manager, templates, body, caller, is_large=is_large)
    return await streams.while_connected(request, _respond(starting, body.stream))


@http.with_body
async def create_completion(request: Request, body: CompletionRequest) -> Response:
    caller, is_large = {"trace_headers": http.trace_headers(request)}, http.has_large_body(request)
    starting = start_completion(http.get_manager(request), body, caller, is_large=is_large)
    return await streams.while_connected(request, _respond(starting, body.stream))


async def _respond(starting: Awaitable[OpenAIReply], stream: bool) -> Response:
    reply = await starting
    reply.generation.pack = http.pack
    if stream:
        return streams.EventStream(reply.generation, _events(reply))
    await reply.finish()
    is_heavy = reply.generation.is_large
    return await http.compute(lambda: http.json_response(reply.whole()), is_heavy=is_heavy)


async def _events(reply: OpenAIReply) -> AsyncGenerator[bytes, None]:
    async with aclosing(reply.chunks()) as chunks:
        async for chunk in chunks:
            yield streams.sse(chunk)
    yield streams.SSE_DONE
