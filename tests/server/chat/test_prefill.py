"""A final message that is continued under a schema, on each API."""

import pytest

from tests.server.chat.clients import CHAT_TOOLS, HELLO

SCHEMA = {
    "type": "object",
    "properties": {"city": {"const": "New York"}},
    "required": ["city"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False, "key_separator": ": "},
}
FORMAT = {"name": "place", "schema": SCHEMA}


def chat(server, messages, **fields):
    fields["response_format"] = {"type": "json_schema", "json_schema": FORMAT}
    body = {"messages": messages, "continue_final_message": True, **fields}
    reply = server.post("/v1/chat/completions", body)
    return reply, lambda: reply.json()["choices"][0]["message"]["content"]


def responses(server, messages):
    text = {"format": {"type": "json_schema", **FORMAT}}
    body = {"input": messages, "continue_final_message": True, "text": text}
    reply = server.post("/v1/responses", body)
    return reply, lambda: reply.json()["output"][-1]["content"][0]["text"]


def anthropic(server, messages):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    body = {"model": "any", "max_tokens": 64, "messages": messages, "output_config": config}
    reply = server.post("/v1/messages", body)
    return reply, lambda: reply.json()["content"][-1]["text"]


def begun(text):
    return [*HELLO, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("api", [chat, responses, anthropic])
def test_the_grammar_goes_on_from_the_prefill_or_refuses_it(scripted_server, api):
    assert api(scripted_server, begun('{"city": "'))[1]() == 'New York"}'
    assert api(scripted_server, begun('{"city": "New'))[1]() == ' York"}'
    refusal, _ = api(scripted_server, begun('{"city": "Rome'))
    assert refusal.status_code == 400 and "'Rome' cannot follow" in refusal.text


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ("Here it is:", '{"city": "New York"}'),
        ('Here it is:\n```json\n{"city":', ' "New York"}'),
        ('<think>\n{"town"}?\n</think>\n\n{"city": "', 'New York"}'),
    ],
)
def test_a_lead_in_and_reasoning_are_outside_the_grammar(scripted_server, prefill, rest):
    assert chat(scripted_server, begun(prefill), tools=CHAT_TOOLS * ("{" in prefill))[1]() == rest


def test_only_the_assistants_message_can_be_continued(scripted_server):
    refusal, _ = responses(scripted_server, HELLO)
    assert refusal.json()["error"]["param"] == "continue_final_message"
