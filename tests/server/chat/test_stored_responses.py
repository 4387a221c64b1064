import json

import httpx2
import openai
import pytest

from tests.server.chat.clients import (
    FULL_REPLY,
    HELLO,
    RESPONSES_TOOLS,
    SDK_KEY,
    openai_client,
    prompt_ids,
    say,
)
from tests.servers import PATIENCE, wait_until
from treadle.server.openai.responses_store import ResponseStore

PATH = "/v1/responses"


def create(server, text="Hi", stream=False, **options):
    options = {"model": "any", "input": "Hello", "extra_body": say(text)} | options
    reply = openai_client(server).responses.create(stream=stream, **options)
    return list(reply)[-1].response if stream else reply


def refusal(server, **body):
    reply = server.post(PATH, {"input": "Hello"} | body, headers=SDK_KEY)
    assert reply.status_code == 400
    return reply.json()["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_referring_to_a_response_gives_the_prompt_of_sending_it(scripted_server, stream):
    server, tools = scripted_server, RESPONSES_TOOLS
    first = create(server, FULL_REPLY, stream, tools=tools, instructions="Only this once.")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Cold"}
        for call in first.output[2:]
    ]
    second = create(server, "So.", stream, input=results, previous_response_id=first.id)
    assert second.previous_response_id == first.id

    def prompt(spell):
        items = [*HELLO, *map(spell, first.output), *results, *map(spell, second.output), *HELLO]
        return prompt_ids(server, PATH, {"input": items})

    sent = prompt(lambda item: item.to_dict())
    assert prompt(lambda item: {"type": "item_reference", "id": item.id}) == sent
    assert prompt(lambda item: {"id": item.id}) == sent
    assert prompt_ids(server, PATH, {"input": "Hello", "previous_response_id": second.id}) == sent


def test_a_response_can_be_read_until_it_is_deleted(scripted_server):
    responses, made = openai_client(scripted_server).responses, create(scripted_server)
    assert responses.retrieve(made.id) == made and made.store
    responses.delete(made.id)
    unstored = create(scripted_server, store=False)
    assert not unstored.store
    for gone in (made, unstored):
        for action in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                action(gone.id)
        error = refusal(scripted_server, previous_response_id=gone.id)
        assert error["code"] == "previous_response_not_found"
        error = refusal(scripted_server, input=[{"id": gone.output[0].id}])
        assert error["param"] == "input[0].id" and "store: false" in error["message"]


def test_another_key_finds_nothing(scripted_server):
    made = create(scripted_server)
    other = openai_client(scripted_server).with_options(api_key="another").responses
    for action in (other.retrieve, other.delete):
        with pytest.raises(openai.NotFoundError):
            action(made.id)
    for body in ({"previous_response_id": made.id}, {"input": [{"id": made.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            other.create(model="any", **body)
    other.create(model="any", input="Hello", extra_body=say("No", rid=made.id))
    assert openai_client(scripted_server).responses.retrieve(made.id) == made


def test_an_item_of_an_interrupted_stream_can_be_referred_to(tiny_server):
    body = {"input": "Hello", "stream": True, "ignore_eos": True, "rid": "interrupted"}
    with httpx2.stream("POST", tiny_server.url + PATH, json=body, timeout=PATIENCE) as reply:
        line = next(line for line in reply.iter_lines() if '"item":' in line)
    assert (
        wait_until(lambda: tiny_server.get(f"{PATH}/interrupted").json().get("status"))
        == "cancelled"
    )
    items = [*HELLO, {"id": json.loads(line[6:])["item"]["id"]}, *HELLO]
    assert tiny_server.post(PATH, {"input": items, "max_output_tokens": 1}).status_code == 200


def test_references_cannot_add_up_to_more_than_a_body(scripted_server):
    [item] = create(scripted_server, " responsibilities" * 100).output
    error = refusal(scripted_server, input=[{"id": item.id}] * 16_000)
    assert "with what it refers to" in error["message"]


@pytest.mark.parametrize(("size", "most"), [(100_000, 1000), (10, 9)], ids=["bytes", "count"])
def test_the_least_recently_used_make_room(tmp_path, size, most):
    store = ResponseStore(str(tmp_path / "store"), 2**20, most)
    for name in map(str, range(40)):
        assert store.put("ann", name, {("item", name): bytes(size)})
        assert store.get("ann", "item", "0")
    kept = [i for i in range(40) if store.get("ann", "item", str(i))]
    assert kept[0] == 0 and kept[1:] == list(range(kept[1], 40)) and 8 <= len(kept) <= 10
    assert (tmp_path / "store").stat().st_size < 1.5 * 2**20
    assert not store.put("ann", "big", {("item", "big"): bytes(2**20)})
    assert store.get("ann", "item", "39")


def test_a_store_that_cannot_be_written_fails_no_reply(tmp_path):
    store = ResponseStore(str(tmp_path / "missing" / "store"), 2**20)
    assert not store.put("ann", "1", {("item", "1"): b"{}"})
