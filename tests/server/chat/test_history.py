"""Whatever an agent has stored is rendered, noted or skipped, and never refused."""

import json

import pytest
from anthropic.types import ContentBlockParam, ToolUnionParam
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from tests.server.chat.clients import (
    ANTHROPIC_TOOLS,
    HELLO,
    RESPONSES_TOOLS,
    SDK_KEY,
    anthropic_client,
    call_text,
    events,
    openai_client,
    prompt_ids,
    say,
)
from tests.server.chat.sdk_samples import BLOB, all_samples
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.frontend.fields import parse
from treadle.server.anthropic.request import MessagesRequest
from treadle.server.openai.responses_call import ResponsesCall
from treadle.server.openai.responses_request import ResponsesRequest
from treadle.text.tokenizer import Tokenizer

REPLY = {"role": "assistant", "content": "Hi"}
GO_ON = {"role": "user", "content": "Go on"}
UNKNOWN = [
    {"type": "hologram"},
    {"type": "hologram", "id": 1, "call_id": [], "text": {}, "content": 1},
    {"type": "hologram_call", "call_id": "1", "arguments": 1},
    {"type": "hologram_call_output", "call_id": "1", "output": [{"image_url": BLOB}]},
]
# As Claude Code and Codex send them.
IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "data": "iVBORw0K", "media_type": "image/png"},
}
IMAGE_PART = {"type": "input_image", "image_url": BLOB, "detail": "high"}
NOTE = "[image omitted: this model reads only text]"


def responses_chat(**body):
    request = parse(ResponsesRequest, body)
    return ResponsesCall(request, request.input).chat


def messages_chat(**body):
    return parse(MessagesRequest, body).to_chat()


def texts(chat):
    return [message.content for message in chat.messages]


def names(tools):
    return [tool.name for tool in tools]


def batches(items, size=50):
    """Each fits the tiny model's context."""
    return [items[start : start + size] for start in range(0, len(items), size)]


@pytest.fixture(scope="module")
def prompt(scripted_server, real_model):
    decode = Tokenizer(fetch_metadata(real_model)).decode

    def render(**body):
        path = "/v1/responses" if "input" in body else "/v1/messages"
        return decode(prompt_ids(scripted_server, path, body))

    return render


def test_every_responses_item_is_taken(prompt):
    items = all_samples(ResponseInputItemParam, BetaResponseInputItemParam) + UNKNOWN
    items = [item for item in items if item.get("type") != "item_reference"]
    assert {"agent_message", "compaction", "local_shell_call"} < {it["type"] for it in items}
    for item in items:
        for after in ([], [GO_ON]):
            chat = responses_chat(input=[*HELLO, REPLY, item, *after])
            assert texts(chat)[0] == "Hello" and BLOB not in repr(chat), item
    for some in batches(items):
        assert "Go on" in prompt(input=[*HELLO, *some, GO_ON])


def test_every_messages_block_is_taken_in_every_place(prompt):
    blocks = all_samples(ContentBlockParam, BetaContentBlockParam) + UNKNOWN
    assert {"image", "server_tool_use", "compaction"} < {block["type"] for block in blocks}
    results = [{"type": "tool_result", "tool_use_id": "1", "content": [it]} for it in blocks]
    turns = [
        {"role": role, "content": [block]}
        for role in ("user", "assistant", "system")
        for block in blocks + results
    ]
    for turn in turns:
        assert messages_chat(messages=[*HELLO, REPLY, turn]).messages
        assert texts(messages_chat(messages=[*HELLO, turn, GO_ON]))[-1] == "Go on", turn
    kept = [turn for turn in turns if turn["content"][0]["type"] != "compaction"]
    for some in batches(kept):
        assert "Go on" in prompt(messages=[*HELLO, *some, GO_ON])


def test_every_tool_is_offered_or_skipped():
    for tool in all_samples(ToolParam) + UNKNOWN:
        is_own = tool["type"] in ("function", "custom", "namespace")
        is_search = tool["type"] == "tool_search" and tool.get("execution") == "client"
        assert bool(responses_chat(input=HELLO, tools=[tool]).tools) == (is_own or is_search), tool
    for tool in all_samples(ToolUnionParam, BetaToolUnionParam) + UNKNOWN:
        chat = messages_chat(messages=HELLO, tools=[tool])
        assert bool(chat.tools) == (tool["type"] == "custom"), tool


def test_an_image_is_a_note_in_a_result_and_in_an_agents_last_turn(prompt):
    use = {"type": "tool_use", "id": "1", "name": "Read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE_BLOCK]}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    items = [
        {"type": "function_call", "call_id": "1", "name": "view_image", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [IMAGE_PART]},
    ]
    for key, image, tools, history in (
        ("messages", IMAGE_BLOCK, ANTHROPIC_TOOLS, turns),
        ("input", IMAGE_PART, RESPONSES_TOOLS, items),
    ):
        pasted = {"role": "user", "content": [image]}
        assert f"tool\n{NOTE}" in prompt(**{key: [*HELLO, *history]})
        assert NOTE in prompt(**{key: [pasted]}, tools=tools)
        assert NOTE in prompt(**{key: [*HELLO, REPLY, pasted]})
        assert NOTE in prompt(**{key: [pasted, GO_ON]})


def test_what_a_client_ran_is_a_call_and_what_a_server_ran_is_skipped():
    action = {"type": "exec", "command": ["ls"], "env": None}
    _, call, result, answer = responses_chat(
        input=[
            *HELLO,
            {"type": "local_shell_call", "id": "x", "call_id": "1", "action": action},
            {"type": "local_shell_call_output", "id": "1", "output": "a.txt"},
            {"type": "web_search_call", "id": "2", "action": {"type": "search"}},
            REPLY,
        ]
    ).messages
    [shell] = call.tool_calls
    assert (shell.name, shell.arguments["action"]["command"]) == ("local_shell", ["ls"])
    assert (result.tool_call_id, result.content) == (shell.id, "a.txt")
    assert (answer.content, answer.tool_calls) == ("Hi", [])
    said = [{"type": "server_tool_use", "id": "1"}, {"type": "text", "text": "Hi"}]
    assert texts(messages_chat(messages=[*HELLO, REPLY | {"content": said}])) == ["Hello", "Hi"]


def test_one_agents_message_reaches_another():
    def told(text):
        parts = [
            {"type": "input_text", "text": "Payload:"},
            {"type": "encrypted_content", "encrypted_content": text},
        ]
        item = {"type": "agent_message", "author": "/root", "recipient": "/a", "content": parts}
        return texts(responses_chat(input=[item]))

    assert told("Count the files") == ["[From /root]\nPayload:\nCount the files"]
    assert "gAAAAAB" not in told("gAAAAABoXyz")[0]


def test_a_compaction_block_stands_for_all_before_it():
    def after(summary):
        blocks = [{"type": "compaction", "content": summary}, {"type": "text", "text": "Hi"}]
        turns = [*HELLO, REPLY | {"content": blocks}, GO_ON]
        return texts(messages_chat(system="Be brief.", messages=turns))

    assert after("We met.") == ["Be brief.", "We met.", "Hi", "Go on"]
    assert after(None) == ["Be brief.", "Hello", "Hi", "Go on"]


def test_a_system_turn_can_be_for_one_user_turn_only():
    turns = [*HELLO, {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}]
    assert texts(messages_chat(messages=turns)) == ["Hello", "Hurry"]
    assert texts(messages_chat(messages=[*turns, REPLY, GO_ON])) == ["Hello", "Hi", "Go on"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_compaction_trigger_gives_a_summary_that_can_be_sent_back(
    scripted_server, prompt, stream
):
    rules = {"role": "developer", "content": "Be brief."}
    body = {"input": [rules, *HELLO, REPLY, {"type": "compaction_trigger"}], "stream": stream}
    reply = scripted_server.post("/v1/responses", body | say("We met."), headers=SDK_KEY)
    response = events(reply)[-1]["response"] if stream else reply.json()
    if stream:
        done = [it["item"] for it in events(reply) if it["type"] == "response.output_item.done"]
        assert done == response["output"]
    sent_back = prompt(input=[rules, *response["output"], GO_ON])
    assert "\nWe met." in sent_back and "Hello" not in sent_back
    assert prompt(input=[GO_ON], previous_response_id=response["id"]) == sent_back


def test_claude_codes_tool_search_changes_only_the_tail(scripted_server, prompt):
    search = {"name": "ToolSearch", "input_schema": {"type": "object"}}
    tools = [search, ANTHROPIC_TOOLS[0] | {"defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": name} for name in ("get_weather", "gone")]
    use = {"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    turns = [*HELLO, REPLY | {"content": [use]}, GO_ON | {"content": [result]}]
    # Claude Code declares a deferred tool only once it has been found.
    before, after = prompt(messages=HELLO, tools=[search]), prompt(messages=turns, tools=tools)
    assert prompt(messages=HELLO, tools=tools) == before
    assert after.startswith(before) and after.count(tools[1]["description"]) == 1
    [call] = (
        anthropic_client(scripted_server)
        .messages.create(
            model="any",
            max_tokens=99,
            messages=turns,
            tools=tools,
            extra_body=say(call_text(city="Oslo")),
        )
        .content
    )
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})


@pytest.mark.parametrize("stream", [False, True])
def test_codexs_tool_search_changes_only_the_tail(scripted_server, prompt, stream):
    member = RESPONSES_TOOLS[0] | {"defer_loading": True}
    group = {"type": "namespace", "name": "mcp__sky", "description": "", "tools": [member]}
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    tools = [search, group]

    def ask(items, text):
        create = openai_client(scripted_server).responses.create
        reply = create(model="any", input=items, tools=tools, stream=stream, extra_body=say(text))
        [item] = (list(reply)[-1].response if stream else reply).output
        return item

    call = ask(HELLO, call_text("tool_search", query="rain"))
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"query": "rain"}
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [group]}
    items = [*HELLO, call.to_dict(), found | {"execution": "client"}]
    before, after = prompt(input=HELLO, tools=tools), prompt(input=items, tools=tools)
    assert "get_weather" not in before and after.startswith(before)
    assert call_text("tool_search", query="rain") in after
    assert after.count(member["description"]) == 1
    call = ask(items, call_text("mcp__sky__get_weather", city="Oslo"))
    assert (call.namespace, call.name) == ("mcp__sky", "get_weather")


def test_a_deferred_tool_is_offered_if_nothing_here_could_find_it_or_it_is_chosen():
    later, other = {"name": "later", "defer_loading": True}, {"name": "other"}
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    search = {"type": "tool_search", "execution": "client"}
    for chat in (
        messages_chat(messages=HELLO, tools=[later, other, hosted]),
        responses_chat(input=HELLO, tools=[later, other, {"type": "tool_search"}]),
    ):
        assert names(chat.tools) == ["later", "other"]
    choice = {"name": "later"}
    for chat in (
        messages_chat(messages=HELLO, tools=[later, other], tool_choice=choice | {"type": "tool"}),
        responses_chat(
            input=HELLO, tools=[later, search], tool_choice=choice | {"type": "function"}
        ),
    ):
        assert "later" not in names(chat.tools) and names(chat.callable_tools) == ["later"]


def test_tools_come_and_go_in_the_middle_of_a_conversation():
    old, new = {"name": "old"}, {"name": "new"}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", **old}},
    ]
    chats = [messages_chat(messages=[*HELLO, {"role": "system", "content": changes}], tools=[old])]
    for update in (
        {"add": [{"definition": new}], "remove": [old]},
        {"replace": [{"definition": new}]},
    ):
        item = {"type": "configuration_update", "tools": update}
        chats.append(responses_chat(input=[*HELLO, item], tools=[old]))
    for chat in chats:
        assert (names(chat.tools), names(chat.callable_tools)) == (["old"], ["new"])

    more = {"type": "additional_tools", "tools": [old, new]}
    assert names(responses_chat(input=[more, more, *HELLO], tools=[old]).tools) == ["old", "new"]
    choice = {"type": "function", **new}
    chat = responses_chat(input=[*HELLO, more, more], tools=[old], tool_choice=choice)
    assert (names(chat.tools), names(chat.callable_tools)) == (["old"], ["new"])


def test_a_configuration_update_sets_the_format_and_the_effort(tiny_server):
    form = {"type": "json_schema", "name": "yes", "schema": {"enum": ["yes"]}}
    item = {
        "type": "configuration_update",
        "text": {"format": form},
        "reasoning": {"effort": "low"},
    }
    reply = openai_client(tiny_server).responses.create(model="any", input=[item, *HELLO])
    assert json.loads(reply.output_text) == "yes"
    assert responses_chat(input=[item, *HELLO]).template_hints["reasoning_effort"] == "low"


def namespace(count, **fields):
    members = [{"name": f"f{i}"} for i in range(count)]
    return {"type": "namespace", "name": "n", "tools": members, **fields}


POINTERS = [{"type": "namespace", "name": "n"}] * 4000
REPLACE = {"type": "configuration_update", "tools": {"replace": []}}


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [namespace(4000, description="x" * 500_000)]},
        {"tools": [namespace(4000, name="x" * 500_000)]},
        {"input": [{"type": "tool_search_output", "tools": [namespace(4000, name="x" * 500)]}] * 3},
        {"tools": [namespace(4000)], "tool_choice": {"type": "allowed_tools", "tools": POINTERS}},
        {"tools": [namespace(4000)], "input": [REPLACE] * 4000},
    ],
    ids=["description", "name", "found", "allowed", "replaced"],
)
def test_what_would_be_repeated_too_often_is_refused_first(body):
    with pytest.raises(RequestError, match="is too large"):
        responses_chat(**{"input": HELLO} | body)


def test_allowed_tools_may_name_thousands_of_namespaces():
    groups = [namespace(1, name=f"n{i}") for i in range(4000)]
    pointers = [{"type": "namespace", "name": group["name"]} for group in groups[1:]]
    choice = {"type": "allowed_tools", "tools": pointers}
    chat = responses_chat(input=HELLO, tools=groups, tool_choice=choice)
    assert names(chat.callable_tools) == [f"n{i}__f0" for i in range(1, 4000)]


def test_the_end_user_is_passed_on():
    def user(struct, **body):
        return parse(struct, body).to_input().user

    assert user(MessagesRequest, messages=HELLO, metadata={"user_id": "ann"}) == "ann"
    assert user(ResponsesRequest, user="ann") == "ann"
    assert user(ResponsesRequest, safety_identifier="bo") == "bo"
