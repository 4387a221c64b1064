"""What holds across the three chat APIs."""

import itertools
import json

import anthropic
import openai
import pytest
from transformers import AutoTokenizer

from tests.chat_samples import HERMES
from tests.server.chat.clients import (
    ANTHROPIC_TOOLS,
    CHAT_TOOLS,
    HELLO,
    PERSON,
    RESPONSES_TOOLS,
    anthropic_client,
    openai_client,
    prompt_ids,
)
from tests.servers import serve
from tests.tiny_model import write_tiny_model
from treadle.checkpoint.model_files import fetch_metadata
from treadle.units import PAGE_SIZE

each_route = pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
TURNS = 10
EMPTY_THOUGHT = 8  # tokens that end each prompt, and that the template leaves out of the history


def conversation():
    """The same one in the words of each API, by route."""
    arguments, as_text = {"city": "Oslo"}, '{"city":"Oslo"}'

    def chat(arguments):
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "get_weather", "arguments": arguments},
        }
        return [
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning_content": "Hm.",
                "tool_calls": [call],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Cold"},
            {"role": "system", "content": "Be kind."},
        ]

    items = [
        *HELLO,
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "get_weather", "arguments": as_text},
        {"type": "function_call_output", "call_id": "1", "output": "Cold"},
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
    ]
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "get_weather", "input": arguments},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "text", "text": "Cold"}],
    }
    messages = [
        *HELLO,
        {"role": "assistant", "content": said},
        {"role": "user", "content": [result]},
        {"role": "system", "content": "Be kind."},
    ]
    return {
        "transformers": chat(arguments),
        "/v1/chat/completions": {"messages": chat(as_text), "tools": CHAT_TOOLS},
        "/v1/responses": {"instructions": "Be brief.", "input": items, "tools": RESPONSES_TOOLS},
        "/v1/messages": {"system": "Be brief.", "messages": messages, "tools": ANTHROPIC_TOOLS},
    }


@each_route
def test_one_conversation_has_the_reference_ids_on_every_api(scripted_server, real_model, path):
    expected = AutoTokenizer.from_pretrained(fetch_metadata(real_model)).apply_chat_template(
        conversation()["transformers"],
        tools=CHAT_TOOLS,
        chat_template=HERMES,
        add_generation_prompt=True,
    )["input_ids"]
    assert prompt_ids(scripted_server, path, conversation()[path]) == expected


def with_one_value_replaced(value, replacement):
    yield replacement
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: new} for new in with_one_value_replaced(item, replacement))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            for new in with_one_value_replaced(item, replacement):
                yield [*value[:i], new, *value[i + 1 :]]


@each_route
def test_a_value_of_the_wrong_type_anywhere_is_no_server_error(tiny_server, path):
    is_anthropic = path == "/v1/messages"
    body = conversation()[path] | {"tool_choice": {"type": "any"} if is_anthropic else "required"}
    limit = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 0}
    statuses = set()
    for replacement in (None, "x", [[]]):
        for changed in itertools.islice(with_one_value_replaced(body, replacement), 1, None):
            reply = tiny_server.post(path, changed | limit)
            assert reply.status_code in (200, 400), changed
            statuses.add(reply.status_code)
    assert statuses == {200, 400}


def chat_loop(server, extra):
    tools = [{"type": "function", "function": {"name": "note", "parameters": PERSON}}]
    messages = [*HELLO]
    for turn in itertools.count():
        reply = openai_client(server).chat.completions.create(
            model="any", messages=messages, tools=tools, tool_choice=tools[0], extra_body=extra
        )
        [call] = reply.choices[0].message.tool_calls
        messages += [
            reply.choices[0].message,
            {"role": "tool", "tool_call_id": call.id, "content": f"No. {turn}"},
        ]
        yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def codex_loop(server, extra):
    tools = [{"type": "function", "name": "note", "parameters": PERSON}]
    items = [{"role": "developer", "content": "Be careful."}, *HELLO]
    for turn in itertools.count():
        reply = openai_client(server).responses.create(
            model="any",
            instructions="Be brief.",
            input=items,
            tools=tools,
            tool_choice={"type": "function", "name": "note"},
            store=False,
            extra_body=extra,
        )
        [call] = reply.output
        items += [
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": "Noted"},
        ]
        items.append({"role": "developer", "content": f"This was turn {turn}."})
        yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def claude_code_loop(server, extra):
    messages = [*HELLO]
    for turn in itertools.count():
        system = [f"x-anthropic-billing-header: cc_version=2; cch={turn};", "Be brief."]
        reply = anthropic_client(server).messages.create(
            model="any",
            max_tokens=200,
            system=[{"type": "text", "text": text} for text in system],
            messages=messages,
            tools=[{"name": "note", "input_schema": PERSON}],
            tool_choice={"type": "tool", "name": "note"},
            extra_body=extra,
        )
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "Noted"}
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        messages.append({"role": "system", "content": f"This was turn {turn}."})
        cached = reply.usage.cache_read_input_tokens
        yield reply.usage.input_tokens + cached, cached


@pytest.mark.parametrize("loop", [chat_loop, codex_loop, claude_code_loop])
@pytest.mark.parametrize("server_name", ["tiny_server", "scripted_server"])
def test_each_turn_of_a_tool_loop_computes_only_its_new_tail(request, server_name, loop):
    """The first server's template knows no tools, and the second one's does."""
    server = request.getfixturevalue(server_name)
    extra = {
        "cache_salt": loop.__name__,
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    turns = list(itertools.islice(loop(server, extra), TURNS))
    for (earlier_prompt, _), (prompt, cached) in itertools.pairwise(turns):
        assert earlier_prompt - EMPTY_THOUGHT - PAGE_SIZE < cached < prompt


def test_a_failure_in_a_stream_reaches_each_sdk(scripted_server):
    options = {"model": "any", "stream": True}
    options["extra_body"] = {"custom_params": {"say": "So far " * 50 + "!", "fail": True}}
    client = openai_client(scripted_server)
    with pytest.raises(openai.APIError, match="detokenizing failed"):
        list(client.chat.completions.create(messages=HELLO, **options))
    with pytest.raises(anthropic.APIStatusError, match="detokenizing failed"):
        list(
            anthropic_client(scripted_server).messages.create(
                messages=HELLO, max_tokens=200, **options
            )
        )
    *_, last = client.responses.create(input=HELLO, **options)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_a_reply_is_aborted_by_its_id(tiny_server):
    create = openai_client(tiny_server).chat.completions.create
    tiny_server.post("/pause_generation", {"mode": "in_place"})
    try:
        stream = create(
            model="any",
            messages=HELLO,
            stream=True,
            max_tokens=5,
            stream_options={"include_usage": True},
        )
        tiny_server.post("/abort_request", {"rid": next(stream).id})
        *_, end, last = stream
    finally:
        tiny_server.post("/continue_generation", {})
    assert (end.choices[0].finish_reason, last.usage.completion_tokens) == ("length", 0)


def test_a_model_with_no_template_behind_a_key(tmp_path):
    config = write_tiny_model(tmp_path) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    with serve(tmp_path, "--threads", 1, "--api-key", "made-up") as server:
        client, options = (
            anthropic_client(server),
            {"model": "any", "messages": HELLO, "max_tokens": 1},
        )
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.messages.create(**options)
        with pytest.raises(anthropic.BadRequestError, match="no chat template"):
            client.with_options(api_key="made-up").messages.create(**options)
        reply = server.post("/v1/completions", {"prompt": "Hi"}, headers={"x-api-key": "made-up"})
        assert reply.json()["choices"][0]["text"]
