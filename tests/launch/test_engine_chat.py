"""`Engine.chat` and `Engine.request`, held to what a server answers."""

import asyncio
import json

import pytest

from tests.servers import wait_until
from treadle import Engine, RequestError

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 6}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR, "strict": True}}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(model_path=tiny_model, threads=1) as engine:
        yield engine


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 2, "n": 2}),
        ("/v1/completions", {"prompt": ["One", "Two"], "echo": True, "logprobs": 1}),
    ],
)
def test_a_whole_body_is_answered_as_by_a_server(engine, tiny_server, url, body):
    body, ignored = body | GREEDY | {"colour": "red"}, []
    ours, theirs = engine.request(url, body, ignored), tiny_server.post(url, body).json()
    assert ours["choices"] == theirs["choices"]
    assert ours.keys() == theirs.keys()
    assert ours["usage"]["total_tokens"] == theirs["usage"]["total_tokens"]
    assert ignored == ["colour"]


def test_streams_and_batches_agree_with_single_replies(engine):
    other = [{"role": "user", "content": "Count to three"}]
    replies = [engine.chat(messages, **GREEDY) for messages in (HI, other)]
    batch = engine.chat([HI, other], **GREEDY)
    assert [it["choices"] for it in batch] == [it["choices"] for it in replies]

    async def stream():
        return [chunk async for chunk in await engine.async_chat(HI, stream=True, **GREEDY)]

    for chunks in (list(engine.chat(HI, stream=True, **GREEDY)), asyncio.run(stream())):
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        assert text == replies[0]["choices"][0]["message"]["content"] != ""


def test_tools_and_schemas(engine):
    settings = {"temperature": 0, "max_tokens": 100}
    [choice] = engine.chat(HI, tools=[PAINT], tool_choice=PAINT, **settings)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "paint")
    assert json.loads(call["function"]["arguments"])["colour"] in ("red", "green")
    history = [
        *HI,
        choice["message"],
        {"role": "tool", "tool_call_id": call["id"], "content": "ok"},
    ]
    schema = {"type": "json_schema", "json_schema": {"schema": COLOUR}}
    [choice] = engine.chat(history, response_format=schema, **settings)["choices"]
    assert json.loads(choice["message"]["content"])["colour"] in ("red", "green")


def test_mistakes_are_named_and_leave_nothing_running(engine):
    with pytest.raises(TypeError, match="temprature"):
        engine.chat(HI, temprature=0)
    with pytest.raises(RequestError, match="url must be one of"):
        engine.request("/v1/embeddings", {})
    with pytest.raises(RequestError, match="stream takes one conversation"):
        engine.chat([HI, HI], stream=True)
    with pytest.raises(RequestError, match=r"messages\[0\].role"):
        engine.chat([HI, [{"role": "nobody"}]], ignore_eos=True)
    engine.chat(HI, ignore_eos=True, stream=True).close()
    wait_until(lambda: engine.flush_cache().success)
