"""Every message and part of the OpenAI SDK's chat request is rendered, noted or skipped."""

import collections.abc
import itertools
from types import NoneType, UnionType
from typing import Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import pytest
from openai.types.chat import ChatCompletionContentPartParam, ChatCompletionMessageParam
from typing_extensions import is_typeddict

from treadle.chat.conversation import ToolCall
from treadle.errors import RequestError
from treadle.frontend.fields import parse
from treadle.frontend.openai_request import ChatCompletionRequest

ASK = {"role": "user", "content": "And now?"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def samples(annotation):
    """Values of a type, in which each option of each union occurs."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Required, NotRequired):
        return samples(args[0])
    if origin in (Union, UnionType):
        return [value for arg in args for value in samples(arg)]
    if origin is Literal:
        return list(args)
    if origin in (list, collections.abc.Iterable):
        return [[value] for value in samples(args[0])]
    if is_typeddict(annotation):
        hints = get_type_hints(annotation, include_extras=True)
        least = {key: samples(it)[0] for key, it in hints.items() if get_origin(it) is Required}
        return [least | {key: value} for key, it in hints.items() for value in samples(it)]
    return [{str: "sample", NoneType: None}[annotation]]


def messages_of(*messages):
    return parse(ChatCompletionRequest, {"messages": list(messages)}).to_chat().messages


def test_each_message_of_the_sdk_is_history(tiny_server):
    history = samples(ChatCompletionMessageParam)
    assert len({message["role"] for message in history}) == 6
    for given in history:
        message, _ = messages_of(given, ASK)
        if any(given.get(key) for key in ("content", "refusal", "audio")):
            assert "sample" in message.content or "omitted" in message.content, given
        if given.get("tool_calls") or given.get("function_call"):
            assert [call.name for call in message.tool_calls] == ["sample"], given
    reply = tiny_server.post("/v1/chat/completions", {"messages": [*history, ASK], "max_tokens": 1})
    assert reply.status_code == 200, reply.text


def test_any_part_may_stand_in_any_role():
    parts = [*samples(ChatCompletionContentPartParam), {"type": "video_url"}, {"type": "hologram"}]
    for role, part in itertools.product(("system", "user", "assistant", "tool", "function"), parts):
        message, _ = messages_of({"role": role, "content": ["before", part, "after"]}, ASK)
        before, middle, after = message.content.split("\n")
        assert (before, after) == ("before", "after")
        assert middle == "sample" if part["type"] == "text" else "omitted" in middle


def test_a_note_names_the_file_and_leaves_out_its_data():
    part = {"type": "file", "file": {"filename": "plan.pdf", "file_data": "AAAA"}}
    message, _ = messages_of({"role": "user", "content": [part]}, ASK)
    assert message.content == "[file plan.pdf omitted: this model reads only text]"


def test_an_image_is_refused_only_in_an_opening_question():
    shown = {"role": "user", "content": [{"type": "text", "text": "What is this?"}, IMAGE]}
    result = {"role": "tool", "content": "It follows."}
    with pytest.raises(RequestError, match="is 'image_url', but this model reads only text"):
        messages_of(shown)
    for history in (
        [shown, ASK],
        [ASK, {"role": "assistant", "content": "Show me."}, shown],
        [result, shown, shown],
        [ASK, result | {"content": [IMAGE]}],
    ):
        assert "[image omitted" in "".join(it.content for it in messages_of(*history))


def test_older_and_custom_calls_are_calls():
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    custom = {"id": "c", "type": "custom", "custom": {"name": "shell", "input": "ls"}}
    call, result, other = messages_of(
        older,
        {"role": "function", "name": "f", "content": "done"},
        older | {"tool_calls": [custom]},
    )
    assert call.tool_calls == [ToolCall("", "f", {"a": 1})]
    assert (result.role, result.name, result.content) == ("tool", "f", "done")
    assert other.tool_calls == [ToolCall("c", "shell", {"input": "ls"})]


def test_a_thinking_part_is_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    [message] = messages_of({"role": "assistant", "content": parts})
    assert (message.reasoning, message.content) == ("Hm.", "Yes.")
