"""`/v1/chat/completions`."""

from collections.abc import AsyncGenerator

from fastapi import Request, Response

from treadle.frontend.chat import Block, ChatGeneration, Event, Reply
from treadle.frontend.openai_request import ChatCompletionRequest
from treadle.messages import TokenLogprob
from treadle.server import http, streams
from treadle.server.chats import run_chat
from treadle.server.openai import common
from treadle.server.openai.common import Json

_FINISH_REASONS = {"stop": "stop", "calls": "tool_calls", "length": "length"}


@http.with_body
async def create_chat_completion(request: Request, body: ChatCompletionRequest) -> Response:
    settings = body.to_input()
    settings.rid = reply_id = body.rid or common.new_id("chatcmpl-")
    chat = await http.compute(body.to_chat, is_heavy=http.has_large_body(request))
    started = await run_chat(request, chat, settings)
    if body.stream:
        envelope = common.envelope(request, "chat.completion.chunk", reply_id)
        with_usage = common.wants_stream_usage(request, body)
        chunks = _chunks(started, envelope, body.stream_reasoning, with_usage)
        return streams.EventStream(started.generation, chunks)
    envelope = common.envelope(request, "chat.completion", reply_id)
    usage = await _usage(started)

    def respond() -> Response:
        choices = [
            _choice(started, reply, reply.logprobs) | {"message": _message(reply)}
            for reply in started.replies
        ]
        return http.json_response(envelope | {"choices": choices, "usage": usage})

    return await http.compute(respond, is_heavy=started.generation.is_large)


async def _chunks(
    started: ChatGeneration, envelope: Json, stream_reasoning: bool, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    def chunk(choice: Json, delta: Json) -> bytes:
        choice["delta"] = delta
        envelope["choices"] = [choice]
        return streams.sse(envelope)

    for reply in started.replies:
        yield chunk(_choice(started, reply, []), {"role": "assistant", "content": ""})
    calls_begun = [0] * len(started.replies)
    async for reply, events, logprobs in started.updates():
        delta: Json = {}
        for event in events:
            calls_begun[reply.index] += event.type == "start" and event.block.kind == "call"
            _add_event(delta, event, calls_begun[reply.index] - 1, stream_reasoning)
        choice = _choice(started, reply, logprobs)
        if reply.finish and delta:  # some clients read no further delta once they see the end
            yield chunk(choice | {"finish_reason": None, "matched_stop": None}, delta)
            yield chunk(choice | {"logprobs": None}, {})
        elif reply.finish or delta or logprobs:
            yield chunk(choice, delta)
    if with_usage:
        yield streams.sse(envelope | {"choices": [], "usage": await _usage(started)})
    yield streams.SSE_DONE


def _add_event(delta: Json, event: Event, call_index: int, stream_reasoning: bool) -> None:
    block = event.block
    if block.kind == "reasoning":
        if event.type == ("delta" if stream_reasoning else "stop"):
            text = delta.get("reasoning", "") + (event.text or block.text)
            delta["reasoning"] = delta["reasoning_content"] = text
    elif block.kind == "content":
        if event.text:
            delta["content"] = delta.get("content", "") + event.text
    elif event.type == "start":
        delta.setdefault("tool_calls", []).append({"index": call_index, **_tool_call(block, "")})
    elif event.type == "delta":
        calls = delta.setdefault(
            "tool_calls", [{"index": call_index, "function": {"arguments": ""}}]
        )
        calls[-1]["function"]["arguments"] += event.text


def _choice(started: ChatGeneration, reply: Reply, logprobs: list[TokenLogprob]) -> Json:
    choice: Json = {"index": reply.index, "logprobs": None, "finish_reason": None}
    if logprobs:
        choice["logprobs"] = {"content": common.logprob_entries(started.tokenizer, logprobs)}
    if reply.finish:
        choice["finish_reason"] = _FINISH_REASONS[reply.ending]
        choice["matched_stop"] = reply.finish.matched
    return choice


def _message(reply: Reply) -> Json:
    calls, reasoning = reply.calls, reply.text("reasoning")
    message: Json = {
        "role": "assistant",
        "content": reply.text("content") or (None if calls else ""),
    }
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call, call.text) for call in calls]
    return message


def _tool_call(call: Block, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call_{call.id}", "type": "function", "function": function}


async def _usage(started: ChatGeneration) -> Json:
    details = {"reasoning_tokens": await started.reasoning_tokens()}
    return common.usage(started.generation) | {"completion_tokens_details": details}
