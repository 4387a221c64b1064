"""From the body of `/v1/responses` to a `Chat`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from treadle.chat.conversation import Chat, Message, Tool, ToolCall
from treadle.frontend.inputs import GenerateInput
from treadle.server import http
from treadle.server.chat_body import Body, check_tools, read_input, read_tool, set_schema
from treadle.server.openai.chat_request import ROLES, read_call_arguments, read_call_mode, read_part
from treadle.server.openai.common import Json, new_id

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)
_ITEMS = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "additional_tools", *HOSTED_ITEMS),
)
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text")
_STATELESS = "is not supported: this server stores nothing, so send the whole conversation as input"


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the client knows it. The model knows every tool as a function with a flat name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponsesCall:
    def __init__(self, body: Body) -> None:
        body.refuse(
            "previous_response_id", "conversation", "prompt", "background", reason=_STATELESS
        )
        self.id = body.string("rid", "") or new_id("resp_")
        self.declared: dict[str, DeclaredTool] = {}
        self.chat = Chat(
            messages=[],
            parallel_tool_calls=body.boolean("parallel_tool_calls", True),
            template_kwargs=body.mapping("chat_template_kwargs"),
        )
        self.chat.hint_effort(body.child("reasoning").string("effort", None))
        self.settings = _read_settings(body)
        self.settings.rid = self.id
        self.echo: Json = {key: body.get(key) for key in _ECHOED} | {
            "parallel_tool_calls": self.chat.parallel_tool_calls,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": [tool.values for tool in body.children("tools") if self._add_tool(tool)],
        }
        self._read_input(body)
        self._read_tool_choice(body)
        check_tools(body, self.chat)

    def _add_tool(self, body: Body, namespace: Body | None = None) -> bool:
        """Offer it to the model, unless it is one that a server would have to run."""
        kind = body.string("type", "function")
        if kind == "namespace" and namespace is None:
            for member in body.children("tools"):
                self._add_tool(member, body)
            return True
        if kind not in ("function", "custom"):
            body.skip(*body.values)
            http.note_ignored_fields([f"tools[].type={kind}"])
            return False
        tool = read_tool(body) if kind == "function" else _custom_tool(body)
        group = namespace.text("name") if namespace else None
        declared = DeclaredTool(tool.name, group, kind == "custom")
        if namespace:
            about = f"{namespace.string('description', '')}\n{tool.description}"
            flat = {"name": _flat_name(group, tool.name), "description": about.strip()}
            tool = replace(tool, definition=tool.definition | flat)
        self.chat.tools.append(tool)
        self.declared[tool.name] = declared
        return True

    def _read_input(self, body: Body) -> None:
        if instructions := body.string("instructions", ""):
            self.chat.messages.append(Message("system", instructions))
        if isinstance(text := body.get("input"), str):
            self.chat.messages.append(Message("user", text))
            return
        for item in body.children("input", required=True):
            self._add_item(item)
        self.chat.messages = list(_join_assistant_items(self.chat.messages))
        if not self.chat.messages:
            raise body.error("input", "has no message")

    def _add_item(self, item: Body) -> None:
        if item.get("type") == "item_reference":
            raise item.error("type", f"item_reference {_STATELESS}")
        kind = item.choice("type", _ITEMS, "message")
        item.skip("id", "status", "phase")
        if kind == "message":
            role = ROLES[item.choice("role", ROLES)]
            self.chat.messages.append(Message(role, item.content("content", read_part)))
        elif kind == "reasoning":
            texts = [item.content(key, _reasoning_part) for key in ("content", "summary")]
            self.chat.messages.append(Message("assistant", reasoning=texts[0] or texts[1]))
        elif kind in ("function_call", "custom_tool_call"):
            is_custom = kind == "custom_tool_call"
            arguments = {"input": item.text("input")} if is_custom else read_call_arguments(item)
            call = ToolCall(item.string("call_id", ""), _called_name(item), dict(arguments))
            self.chat.messages.append(Message("assistant", tool_calls=[call]))
        elif kind.endswith("_output"):
            result = item.content("output", read_part)
            self.chat.messages.append(Message("tool", result, tool_call_id=item.text("call_id")))
        elif kind == "additional_tools":
            for tool in item.children("tools"):
                self._add_tool(tool)
        else:
            item.skip(*item.values)
            http.note_ignored_fields([f"input[].type={kind}"])

    def _read_tool_choice(self, body: Body) -> None:
        if not isinstance(body.get("tool_choice"), dict):
            self.chat.tool_choice = read_call_mode(body, "tool_choice")
            return
        choice = body.child("tool_choice")
        if choice.choice("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
            self.chat.force_call(_called_name(choice))
            return
        self.chat.tool_choice = read_call_mode(choice, "mode")
        self.chat.allowed_tools = [
            name for tool in choice.children("tools") for name in self._allowed_names(tool)
        ]

    def _allowed_names(self, tool: Body) -> list[str]:
        kind = tool.string("type", "function")
        if kind == "namespace":
            return [key for key, it in self.declared.items() if it.namespace == tool.text("name")]
        return [_called_name(tool)] if kind in ("function", "custom") else []


def _join_assistant_items(messages: list[Message]) -> Iterator[Message]:
    """One turn's reasoning, text and calls come as separate items."""
    for role, run in groupby(messages, key=lambda message: message.role):
        items = list(run)
        if role != "assistant":
            yield from items
            continue
        yield Message(
            "assistant",
            "\n".join(item.content for item in items if item.content),
            reasoning="".join(item.reasoning for item in items),
            tool_calls=[call for item in items for call in item.tool_calls],
        )


def _read_settings(body: Body) -> GenerateInput:
    settings = read_input(body, "input", {"max_new_tokens": "max_output_tokens", "stop": "stop"})
    included = body.strings("include", max_items=64, max_chars=256)
    settings.top_logprobs_num = body.get("top_logprobs")
    settings.return_logprob = bool(
        settings.top_logprobs_num or "message.output_text.logprobs" in included
    )
    settings.field_names["top_logprobs_num"] = "top_logprobs"
    if not body.values.get("store"):
        body.skip("store")
    text = body.child("text")
    form = text.child("format")
    form.skip("name", "strict")  # every schema is enforced
    kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind == "json_object":
        set_schema(settings, text, "format", {"type": "object"})
    elif kind == "json_schema":
        set_schema(settings, form, "schema", form.get("schema"))
    return settings


def _custom_tool(body: Body) -> Tool:
    """A tool that takes free text, as a function with that one argument."""
    tool = read_tool(body)
    definition = tool.definition | {"parameters": _CUSTOM_PARAMETERS}
    form = body.child("format")
    if form.choice("type", ("text", "grammar"), "text") == "grammar":
        grammar = (
            f"The input must match this {form.text('syntax')} grammar:\n{form.text('definition')}"
        )
        definition["description"] = f"{tool.description}\n{grammar}".strip()
    return Tool(definition)


def _reasoning_part(part: Body) -> str:
    part.skip("type")
    return part.text("text")


def _called_name(item: Body) -> str:
    return _flat_name(item.string("namespace", None), item.text("name"))


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
