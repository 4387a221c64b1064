import anthropic
import jsonschema
import pytest
from anthropic.types import ErrorResponse

from tests.server.chat.clients import (
    ANTHROPIC_TOOLS,
    FULL_REPLY,
    HELLO,
    PERSON,
    anthropic_client,
    call_text,
    say,
)

DEFAULTS = {"model": "any", "messages": HELLO, "max_tokens": 200}


def plain(server, **options):
    return anthropic_client(server).messages.create(**DEFAULTS | options)


def streamed(server, **options):
    with anthropic_client(server).messages.stream(**DEFAULTS | options) as stream:
        return stream.get_final_message()


def blocks(message):
    field = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, field[block.type])) for block in message.content]


both_modes = pytest.mark.parametrize("ask", [plain, streamed])


@both_modes
def test_the_real_model_continues_a_final_assistant_message(real_server, ask):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is"}]
    message = ask(
        real_server, messages=messages, stop_sequences=["ris"], extra_body={"temperature": 0}
    )
    assert blocks(message) == [("text", " Pa")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "ris")


@both_modes
def test_thinking_text_and_tool_use_are_blocks(scripted_server, ask):
    message = ask(scripted_server, tools=ANTHROPIC_TOOLS, extra_body=say(FULL_REPLY))
    assert blocks(message) == [
        ("thinking", "Two cities."),
        ("text", "I will look 👀"),
        ("tool_use", {"city": "Tromsø"}),
        ("tool_use", {"city": "Rome", "days": 2}),
    ]
    assert message.stop_reason == "tool_use"
    assert ask(scripted_server, extra_body=say("Hi")).stop_reason == "end_turn"


@both_modes
def test_a_cut_or_broken_call_still_has_an_object_for_its_input(scripted_server, ask):
    script = say(call_text(days=2, city="A rather long name for a city, as names of cities go"))
    message = ask(scripted_server, tools=ANTHROPIC_TOOLS, max_tokens=34, extra_body=script)
    assert (blocks(message), message.stop_reason) == ([("tool_use", {"days": 2})], "max_tokens")
    script = say('<tool_call>{"name": "get_weather", "arguments": {city: Oslo}}')
    assert blocks(ask(scripted_server, tools=ANTHROPIC_TOOLS, extra_body=script)) == [
        ("tool_use", {"city": "Oslo"})
    ]


def test_thinking_reaches_the_template(scripted_server):
    def first_block(kind):
        return plain(scripted_server, thinking={"type": kind}, extra_body=say("Hm")).content[0].type

    assert (first_block("adaptive"), first_block("disabled")) == ("thinking", "text")


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "note"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_tool_choice_is_enforced(tiny_server, choice):
    tools = [
        {"name": "note", "input_schema": PERSON},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    [call] = plain(tiny_server, tools=tools, tool_choice=choice).content
    jsonschema.validate(call.input, PERSON)


def test_an_output_format_is_enforced(tiny_server):
    config = {"format": {"type": "json_schema", "schema": {"enum": ["yes"]}}}
    assert blocks(plain(tiny_server, output_config=config)) == [("text", '"yes"')]
    in_beta = {"output_format": config["format"]}
    assert blocks(plain(tiny_server, extra_body=in_beta)) == [("text", '"yes"')]


@both_modes
def test_usage_adds_up_to_the_count(tiny_server, ask):
    options = {"system": f"Be brief, {ask.__name__}.", "tools": ANTHROPIC_TOOLS}
    counted = anthropic_client(tiny_server).messages.count_tokens(
        model="any", messages=HELLO, **options
    )
    cold, warm = (ask(tiny_server, max_tokens=2, **options).usage for _ in range(2))
    assert warm.cache_read_input_tokens > cold.cache_read_input_tokens
    for usage in (cold, warm):
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
        assert usage.output_tokens == 2


def test_a_prompt_over_the_context_can_still_be_counted(tiny_server):
    messages = [{"role": "user", "content": "word " * 20_000}]
    assert (
        anthropic_client(tiny_server)
        .messages.count_tokens(model="any", messages=messages)
        .input_tokens
        > 20_000
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "messages must be"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "no images"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long"),
        ({"max_tokens": -2}, "max_tokens must be"),
        ({"stop_sequences": [1]}, "stop_sequences must be"),
        ({"tool_choice": {"type": "tool", "name": "nap"}}, "tool_choice names 'nap'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_anthropics_shape(tiny_server, body, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        plain(tiny_server, stream=True, extra_body=body)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error" and words in error.message


@both_modes
def test_a_full_context_is_told_apart_from_max_tokens(tiny_server, ask):
    context = tiny_server.get("/v1/models").json()["data"][0]["max_model_len"]
    count = anthropic_client(tiny_server).messages.count_tokens
    room = context - count(model="any", messages=HELLO).input_tokens
    messages = [{"role": "user", "content": "Hello" + " word" * (room - 3)}]
    options = {"messages": messages, "extra_body": {"ignore_eos": True}}
    reasons = [ask(tiny_server, max_tokens=most, **options).stop_reason for most in (3, 4)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
