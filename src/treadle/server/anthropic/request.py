"""From the body of `/v1/messages` to a `Chat`."""

import secrets

from treadle.chat.conversation import Chat, Message, Role, Tool, ToolCall
from treadle.frontend.inputs import GenerateInput
from treadle.server import http
from treadle.server.chat_body import Body, check_tools, read_input, read_tool, set_schema

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
# Claude Code's first system block. It differs in each request, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def read_call(body: Body) -> tuple[Chat, GenerateInput]:
    # Clients know when to shorten their history by the words "prompt is too long".
    settings = read_input(
        body, "prompt", {"max_new_tokens": "max_tokens", "stop": "stop_sequences"}
    )
    settings.rid = body.string("rid", "") or f"msg_{secrets.token_hex(12)}"
    chat = Chat(
        messages=_messages(body),
        tools=[tool for item in body.children("tools") if (tool := _tool(item))],
        template_kwargs=body.mapping("chat_template_kwargs"),
    )
    last = chat.messages[-1]
    chat.continue_final_message = last.role == "assistant" and not last.tool_calls
    output = body.child("output_config")
    if output.get("format") is not None:
        form = output.child("format")
        form.choice("type", ["json_schema"])
        set_schema(settings, form, "schema", form.get("schema"))
    chat.hint_effort(output.string("effort", None))
    if thinking := body.child("thinking").string("type", None):
        chat.template_hints["enable_thinking"] = thinking != "disabled"
    _read_tool_choice(body.child("tool_choice"), chat)
    check_tools(body, chat)
    return chat, settings


def _messages(body: Body) -> list[Message]:
    system = body.content("system", _system_text)
    system = _without_billing_header(system)
    messages = [Message("system", system)] if system else []
    for item in body.children("messages", required=True):
        role = _ROLES[item.choice("role", _ROLES)]
        if isinstance(item.get("content"), list):
            messages += _turns(role, item.children("content"))
        else:
            messages.append(Message(role, item.text("content")))
    return messages


def _system_text(block: Body) -> str:
    return _without_billing_header(_text(block))


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _turns(role: Role, blocks: list[Body]) -> list[Message]:
    """A user's tool results become turns of their own, ahead of the text beside them."""
    turn, results, texts = Message(role), [], []
    for block in blocks:
        kind = block.get("type")
        block.skip("cache_control", "signature")
        if kind == "tool_result" and role == "user":
            text = block.content("content", _text)
            text = f"Error: {text}" if block.boolean("is_error") else text
            results.append(Message("tool", text, tool_call_id=block.text("tool_use_id")))
        elif kind == "tool_use" and role == "assistant":
            call = ToolCall(block.text("id"), block.text("name"), block.mapping("input"))
            turn.tool_calls.append(call)
        elif kind == "thinking":
            turn.reasoning += block.text("thinking")
        elif kind != "redacted_thinking":
            texts.append(_text(block))
    turn.content = "\n".join(filter(None, texts))
    return results if results and not turn.content else [*results, turn]


def _text(block: Body) -> str:
    kind = block.get("type")
    block.skip("cache_control")  # every prefix is cached
    if kind == "text":
        return block.text("text")
    if kind == "tool_reference":
        return block.text("tool_name")
    if kind == "search_result":
        parts = [block.text("title"), block.text("source"), block.content("content", _text)]
    elif kind == "document":
        source = block.child("source")
        source.skip("media_type")
        is_plain = source.choice("type", ("text", "content")) == "text"
        text = source.text("data") if is_plain else source.content("content", _text)
        parts = [block.string("title", ""), block.string("context", ""), text]
    else:
        raise block.must_be("type", "a kind of text that fits here (this server reads no images)")
    return "\n".join(filter(None, parts))


def _tool(body: Body) -> Tool | None:
    """None for one of Anthropic's own tools, which come without a schema."""
    body.skip("cache_control")
    if (kind := body.string("type", "custom")) == "custom":
        return read_tool(body, "input_schema")
    body.skip(*body.values)
    http.note_ignored_fields([f"tools[].type={kind}"])
    return None


def _read_tool_choice(choice: Body, chat: Chat) -> None:
    chat.parallel_tool_calls = not choice.boolean("disable_parallel_tool_use")
    kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    if kind == "tool":
        chat.force_call(choice.text("name"))
    elif kind != "auto":
        chat.tool_choice = "required" if kind == "any" else "none"
