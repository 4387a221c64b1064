import json

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, completion_create_params

from tests.chat_samples import MISTRAL, WEATHER, write_tokenizer_with_markers
from tests.server.chat.clients import (
    CHAT_TOOLS,
    FULL_REPLY,
    HELLO,
    PERSON,
    call_text,
    events,
    openai_client,
    prompt_ids,
    say,
    serve_scripted,
)
from tests.servers import wait_until
from tests.tiny_model import write_tiny_model
from treadle.text.tokenizer import Tokenizer

CHAT = "/v1/chat/completions"


def plain(server, **options):
    options = {"model": "any", "messages": HELLO, "temperature": 0} | options
    return openai_client(server).chat.completions.create(**options)


def streamed(server, **options):
    """Every chunk is checked against the SDK's type, and the SDK joins them."""
    state = ChatCompletionStreamState()
    for chunk in plain(server, stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return (
        getattr(message, "reasoning_content", ""),
        message.content or "",
        calls,
        choice.finish_reason,
    )


both_modes = pytest.mark.parametrize("ask", [plain, streamed])


@both_modes
def test_the_real_model_answers(real_server, ask):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [choice] = ask(real_server, messages=question, max_tokens=40, stop=".").choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"


@both_modes
def test_reasoning_text_and_parallel_calls_each_have_their_field(scripted_server, ask):
    [choice] = ask(scripted_server, tools=CHAT_TOOLS, extra_body=say(FULL_REPLY)).choices
    calls = [("get_weather", '{"city": "Tromsø"}'), ("get_weather", '{"city": "Rome", "days": 2}')]
    assert summary(choice) == ("Two cities.", "I will look 👀", calls, "tool_calls")
    assert choice.message.reasoning == "Two cities."
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_call_cut_anywhere_is_the_same_in_both_modes(scripted_server):
    options = {"tools": CHAT_TOOLS, "extra_body": say(call_text(city="Oslo"))}
    length = plain(scripted_server, **options).usage.completion_tokens
    seen = set()
    for max_tokens in range(1, length - 1):
        [whole] = plain(scripted_server, max_tokens=max_tokens, **options).choices
        [joined] = streamed(scripted_server, max_tokens=max_tokens, **options).choices
        _, content, calls, finish_reason = summary(whole)
        assert summary(joined) == summary(whole) and (content, finish_reason) == ("", "length")
        seen.update(arguments for _, arguments in calls)
    assert {"", '{"city": "Oslo"}'} < seen and all('{"city": "Oslo"}'.startswith(s) for s in seen)


@both_modes
def test_a_call_inside_a_block_that_the_template_opened_is_not_lost(scripted_server, ask):
    script = say(f"I should look.\n{call_text(city='Oslo')}")
    [choice] = ask(
        scripted_server, tools=CHAT_TOOLS, reasoning_effort="low", extra_body=script
    ).choices
    assert summary(choice) == (
        "I should look.",
        "",
        [("get_weather", '{"city": "Oslo"}')],
        "tool_calls",
    )


def test_options_that_change_the_parsing(scripted_server):
    def ask(extra=None, **options):
        script = say(FULL_REPLY, **extra or {})
        return summary(
            streamed(scripted_server, tools=CHAT_TOOLS, extra_body=script, **options).choices[0]
        )

    assert len(ask(parallel_tool_calls=False)[2]) == 1
    assert ask(tool_choice="none")[2:] == ([], "stop")
    assert ask({"separate_reasoning": False})[1].startswith("<think>\nTwo cities.")
    body = {"messages": HELLO, "stream": True, "stream_reasoning": False, **say(FULL_REPLY)}
    deltas = [chunk["choices"][0]["delta"] for chunk in events(scripted_server.post(CHAT, body))]
    assert [delta["reasoning"] for delta in deltas if "reasoning" in delta] == ["Two cities."]


@pytest.mark.parametrize(
    "tool_choice",
    [
        "required",
        {"type": "function", "function": {"name": "get_weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": CHAT_TOOLS}},
    ],
    ids=["required", "named", "allowed"],
)
def test_the_135m_model_makes_a_valid_call_when_it_must(real_server, tool_choice):
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    others = (
        [] if tool_choice == "required" else [{"type": "function", "function": {"name": "nap"}}]
    )
    options = {"tools": others + CHAT_TOOLS, "tool_choice": tool_choice, "max_tokens": 120}
    options["parallel_tool_calls"] = False  # or so small a model goes on calling
    [choice] = streamed(real_server, messages=question, **options).choices
    _, content, [(name, arguments), *_], finish_reason = summary(choice)
    assert (content, name, finish_reason) == ("", "get_weather", "tool_calls")
    jsonschema.validate(json.loads(arguments), WEATHER["parameters"])
    assert "Paris" in arguments


@both_modes
def test_structured_output_is_valid(tiny_server, ask):
    form = {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON, "strict": True}}
    for choice in ask(tiny_server, response_format=form, n=2, temperature=1, seed=3).choices:
        jsonschema.validate(json.loads(choice.message.content), PERSON)


def test_json_object_and_regex(tiny_server):
    braces = {107: 50, 109: 100}
    reply = plain(
        tiny_server,
        response_format={"type": "json_object"},
        logit_bias=braces,
        max_tokens=60,
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    reply = plain(tiny_server, extra_body={"regex": "(Yes|No)"})
    assert reply.choices[0].message.content in ("Yes", "No")


def test_markers_that_are_single_tokens(tmp_path):
    """Mistral's are control tokens, which the detokenizer would otherwise leave out."""
    size = write_tokenizer_with_markers(tmp_path)
    model = write_tiny_model(tmp_path / "model", vocab_size=size)
    (tmp_path / "tokenizer.json").replace(model / "tokenizer.json")
    end_of_thought, calls_marker = map(
        Tokenizer(model).added_tokens.get, ("</think>", "[TOOL_CALLS]")
    )
    template = MISTRAL + "{% if enable_thinking %}<think>{% endif %}"
    with serve_scripted(model, template, tmp_path, "--force-stream-usage") as server:
        tool = {"type": "function", "function": {"name": "f", "parameters": PERSON}}
        [choice] = streamed(
            server, tools=[tool], tool_choice=tool, logit_bias={calls_marker: 100}
        ).choices
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), PERSON)

        form = {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}
        bias = {end_of_thought: 100}
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        reply = streamed(server, response_format=form, max_tokens=9, extra_body=thinking)
        assert reply.choices[0].message.reasoning_content and reply.usage.completion_tokens == 9
        reply = plain(server, response_format=form, logit_bias=bias, extra_body=thinking)
        jsonschema.validate(json.loads(reply.choices[0].message.content), PERSON)


def test_logprobs_spell_the_reply_in_both_modes(scripted_server):
    options = {"logprobs": True, "top_logprobs": 3, "extra_body": say("A 🦩!")}
    entries = plain(scripted_server, **options).choices[0].logprobs.content
    assert streamed(scripted_server, **options).choices[0].logprobs.content == entries
    assert bytes(byte for entry in entries for byte in entry.bytes).decode().startswith("A 🦩!")
    assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_n_replies_differ_and_a_seed_repeats_them_in_both_modes(tiny_server):
    options = {"n": 3, "seed": 7, "temperature": 1, "max_completion_tokens": 5, "max_tokens": 9}
    whole = plain(tiny_server, **options)
    assert list(map(summary, streamed(tiny_server, **options).choices)) == list(
        map(summary, whole.choices)
    )
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.completion_tokens == 15
    assert {choice.finish_reason for choice in whole.choices} == {"length"}


def test_streamed_usage_is_a_last_chunk_with_no_choices(scripted_server):
    options = {"extra_body": say("<think>Two cities.</think>Yes", cache_salt="usage")}
    *chunks, last = plain(
        scripted_server, stream=True, stream_options={"include_usage": True}, **options
    )
    assert last.choices == [] and last.usage == plain(scripted_server, **options).usage
    assert last.usage.completion_tokens_details.reasoning_tokens == 3
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert all(chunk.choices for chunk in plain(scripted_server, stream=True, **options))


def test_a_final_message_is_continued(real_server):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is"}]
    reply = plain(
        real_server, messages=messages, max_tokens=2, extra_body={"continue_final_message": True}
    )
    assert reply.choices[0].message.content.startswith(" Paris")


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_content_parts_give_the_prompt_of_their_text(scripted_server, role):
    def ids(content):
        return prompt_ids(
            scripted_server, CHAT, {"messages": [{"role": role, "content": content}, *HELLO]}
        )

    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    assert ids(parts[:1]) == ids("One") != ids(parts) == ids("One\ntwo")


def test_a_reply_can_be_sent_back_as_it_is_under_either_name_for_reasoning(scripted_server):
    reply = plain(scripted_server, tools=CHAT_TOOLS, extra_body=say(FULL_REPLY))
    message = reply.choices[0].message.model_dump()

    def ids(**changes):
        return prompt_ids(scripted_server, CHAT, {"messages": [*HELLO, message | changes]})

    assert ids() == ids(reasoning=None) == ids(reasoning_content=None)
    assert ids() != ids(reasoning=None, reasoning_content=None)
    message["tool_calls"][0]["function"]["arguments"] = '{"city": "Tro'
    assert ids()


def test_a_tool_with_no_parameters_is_called_with_no_arguments(tiny_server):
    tool = {"type": "function", "function": {"name": "nap"}}
    [call] = plain(tiny_server, tools=[tool], tool_choice=tool).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("nap", "{}")


def test_null_means_absent(tiny_server):
    fields = [*completion_create_params.CompletionCreateParamsBase.__annotations__, "stream", "rid"]
    fields += ["top_k", "regex", "priority", "cache_salt", "chat_template_kwargs", "lora_path"]
    message = HELLO[0] | dict.fromkeys(["name", "tool_calls", "tool_call_id", "audio"])
    body = {"max_tokens": 3, "seed": 1}
    nulls = tiny_server.post(CHAT, dict.fromkeys(fields) | body | {"messages": [message]})
    bare = tiny_server.post(CHAT, body | {"messages": HELLO})
    assert (
        ChatCompletion.model_validate(nulls.json()).choices == ChatCompletion(**bare.json()).choices
    )


def test_unknown_fields_are_accepted_and_logged_once(fresh_server):
    message = HELLO[0] | {"name": "ada", "mood": "fine"}
    body = {"messages": [message, message], "tools": [], "max_tokens": 1, "flavour\n": 1}
    body |= {"spaces_between_special_tokens": False, "z" * 5000: 1}
    assert [fresh_server.post(CHAT, body).status_code for _ in range(2)] == [200, 200]
    log = fresh_server.log()
    assert log.count("'messages[].mood'") == log.count(r"'flavour\n'") == 1
    assert "'spaces_between_special_tokens'" in log and "z" * 200 not in log
    assert "'max_tokens'" not in log and "'messages[].name'" not in log


def test_half_a_surrogate_pair_is_text_like_any_other(tiny_server):
    body = b'\xef\xbb\xbf{"messages": [{"role": "User", "content": "a\\ud83d"}], "max_tokens": 1}'
    assert tiny_server.post(CHAT, content=body).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_dropped_stream_stops_generating(tiny_server, path):
    def running():
        return tiny_server.get("/get_load").json()[0]["num_reqs"]

    body = {"messages": HELLO, "input": "Hi", "stream": True, "ignore_eos": True}
    body |= {"n": 4} if path.endswith("completions") else {}
    body |= {"prompt": "Hi", "max_tokens": 8000} if path == "/v1/completions" else {}
    with tiny_server.client.stream("POST", path, json=body) as reply:
        assert reply.status_code == 200
        lines = reply.iter_lines()
        next(lines)
        tiny_server.post("/pause_generation", {"mode": "in_place"})  # so that it cannot just end
        was_running = running()
    try:
        wait_until(lambda: not running())
    finally:
        tiny_server.post("/continue_generation", {})
    assert was_running


def user(content):
    return [{"role": "user", "content": content}]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}


BAD_PATTERN = {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": user(7)}, "messages[0].content"),
        (
            {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
            "messages[0].content[0].type",
        ),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type"),
        ({"messages": user("word " * 9000)}, "messages"),
        ({"messages": user("word " * 10**6)}, "messages"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs"),
        ({"functions": [WEATHER]}, "functions"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"tools": CHAT_TOOLS * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "nap"}}}, "tool_choice"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": BAD_PATTERN, "strict": True}}],
                "tool_choice": "required",
            },
            "tools",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": schema_format(BAD_PATTERN)}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_before_any_stream(tiny_server, body, param):
    with pytest.raises(openai.BadRequestError) as caught:
        plain(tiny_server, stream=True, extra_body=body)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert param in caught.value.body["message"]
