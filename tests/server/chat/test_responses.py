import json

import jsonschema
import openai
import pytest

from tests.server.chat.clients import (
    FULL_REPLY,
    PERSON,
    RESPONSES_TOOLS,
    call_text,
    openai_client,
    prompt_ids,
    say,
)
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text.tokenizer import Tokenizer

CODEX_TOOLS = [
    *RESPONSES_TOOLS,
    {
        "type": "namespace",
        "name": "mcp__files__",
        "description": "Files on disk.",
        "tools": [{"type": "function", "name": "read", "parameters": PERSON}],
    },
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'},
    },
    {"type": "web_search"},
]


def plain(server, **options):
    options = {"model": "any", "input": "Hello", "temperature": 0} | options
    return openai_client(server).responses.create(**options)


def streamed(server, **options):
    """Checks the order of the events, and that the deltas add up to each item."""
    events = list(plain(server, stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    created, _, *middle, last = events
    assert (created.type, last.type) == ("response.created", f"response.{last.response.status}")
    for index, item in enumerate(last.response.output):
        added, *inner, done = [event for event in middle if event.output_index == index]
        assert (added.item.id, done.item) == (item.id, item)
        deltas = [event.delta for event in inner if event.type.endswith(".delta")]
        assert "".join(deltas) == text_of(item)
    return last.response


def text_of(item):
    if item.type in ("reasoning", "message"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


both_modes = pytest.mark.parametrize("ask", [plain, streamed])


def test_the_sdks_stream_helper_follows_the_real_model(real_server):
    options = {"input": "What is the capital of France?", "temperature": 0, "max_output_tokens": 60}
    with openai_client(real_server).responses.stream(model="any", **options) as stream:
        response = stream.get_final_response()
    assert "Paris" in response.output_text and response.status == "completed"


@both_modes
def test_each_block_is_an_item(scripted_server, ask):
    response = ask(scripted_server, tools=RESPONSES_TOOLS, extra_body=say(FULL_REPLY))
    assert [(item.type, text_of(item)) for item in response.output] == [
        ("reasoning", "Two cities."),
        ("message", "I will look 👀"),
        ("function_call", '{"city": "Tromsø"}'),
        ("function_call", '{"city": "Rome", "days": 2}'),
    ]
    assert response.status == "completed"
    assert response.usage.output_tokens_details.reasoning_tokens == 3


@both_modes
def test_a_cut_response_is_incomplete(scripted_server, ask):
    script = say(call_text(city="A rather long name for a city, as names of cities go"))
    response = ask(scripted_server, tools=RESPONSES_TOOLS, max_output_tokens=28, extra_body=script)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [(item.type, item.status) for item in response.output] == [
        ("function_call", "incomplete")
    ]


@both_modes
def test_codex_tools_come_back_under_their_declared_names(fresh_server, ask, real_model):
    text = call_text("mcp__files__read", name_="a") + call_text("apply_patch", input="*** Begin\n")
    response = ask(fresh_server, tools=CODEX_TOOLS, extra_body=say(text))
    read, patch = response.output
    assert (read.type, read.namespace, read.name) == ("function_call", "mcp__files__", "read")
    assert (patch.type, patch.name, patch.input) == (
        "custom_tool_call",
        "apply_patch",
        "*** Begin\n",
    )
    assert [tool.type for tool in response.tools] == ["function", "namespace", "custom"]
    assert fresh_server.log().count("tools[].type=web_search") == 1

    history = [
        {"role": "user", "content": "Hello"},
        *(item.model_dump() for item in response.output),
        {"type": "function_call_output", "call_id": read.call_id, "output": "was read"},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "was patched"},
    ]
    ids = prompt_ids(fresh_server, "/v1/responses", {"input": history, "tools": CODEX_TOOLS})
    prompt = Tokenizer(fetch_metadata(real_model)).decode(ids)
    assert all(
        part in prompt for part in (text, "Files on disk.", "start: ", "was read", "was patched")
    )


def test_a_named_tool_and_a_text_format_are_enforced(tiny_server):
    choice = {"type": "function", "name": "read", "namespace": "mcp__files__"}
    [call] = plain(tiny_server, tools=CODEX_TOOLS, tool_choice=choice).output
    jsonschema.validate(json.loads(call.arguments), PERSON)
    text = {"format": {"type": "json_schema", "name": "person", "schema": PERSON}}
    jsonschema.validate(json.loads(plain(tiny_server, text=text).output_text), PERSON)


@both_modes
def test_logprobs_are_included_if_asked(tiny_server, ask):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    [message] = ask(tiny_server, max_output_tokens=4, **options).output
    assert [len(entry.top_logprobs) for entry in message.content[0].logprobs] == [2] * 4


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": []}, "input"),
        ({"input": "word " * 9000}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format.schema",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_before_any_stream(tiny_server, body, param):
    with pytest.raises(openai.BadRequestError) as caught:
        plain(tiny_server, stream=True, extra_body=body)
    assert caught.value.param == param
