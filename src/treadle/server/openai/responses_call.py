"""From the body of `/v1/responses` to a `Chat`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from treadle.chat.conversation import Chat, Message, Tool, ToolCall
from treadle.frontend.api_request import check_continuation, check_tools, text_of
from treadle.frontend.fields import Skipped
from treadle.frontend.openai_request import as_object
from treadle.server.openai import responses_request as api
from treadle.server.openai.common import Json

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text")


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the client knows it. The model knows every tool as a function with a flat name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponsesCall:
    def __init__(self, body: api.ResponsesRequest) -> None:
        self.settings = body.to_input()
        self.echo: Json = {key: body.raw.get(key) for key in _ECHOED} | {
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.raw.get("tool_choice") or "auto",
            "tools": [tool.raw for tool in body.tools if not isinstance(tool, Skipped)],
        }
        self.declared: dict[str, DeclaredTool] = {}
        self.chat = chat = Chat(
            messages=[Message("system", body.instructions)] if body.instructions else [],
            parallel_tool_calls=body.parallel_tool_calls,
            continue_final_message=body.continue_final_message,
            template_kwargs=body.chat_template_kwargs,
        )
        chat.hint_effort(body.reasoning.effort)
        for tool in body.tools:
            self._add_tool(tool)
        if isinstance(body.input, str):
            chat.messages.append(Message("user", body.input))
        else:
            chat.messages += _join_assistant_items(self._read_items(body.input))
        if not chat.messages:
            raise body.field_error("input", "has no message")
        match body.tool_choice:
            case api.ChosenTool(namespace=namespace, name=name):
                chat.force_call(_flat_name(namespace, name))
            case api.AllowedTools() as allowed:
                chat.tool_choice = allowed.mode
                chat.allowed_tools = list(self._allowed_names(allowed))
            case mode:
                chat.tool_choice = mode
        check_continuation(chat)
        check_tools(chat)

    def _add_tool(self, spec: api.AnyTool, namespace: api.Namespace | None = None) -> None:
        if isinstance(spec, api.Namespace):
            for member in spec.tools:
                self._add_tool(member, spec)
        elif not isinstance(spec, Skipped):
            tool = _custom_tool(spec) if isinstance(spec, api.CustomTool) else spec.to_tool()
            group = namespace.name if namespace else None
            if namespace:
                about = f"{namespace.description}\n{tool.description}"
                flat = {"name": _flat_name(group, tool.name), "description": about.strip()}
                tool = replace(tool, definition=tool.definition | flat)
            self.chat.tools.append(tool)
            self.declared[tool.name] = DeclaredTool(spec.name, group, spec.type == "custom")

    def _read_items(self, items: list[api.InputItem]) -> Iterator[Message]:
        for item in items:
            match item:
                case api.MessageItem(role=role):
                    yield Message("system" if role == "developer" else role, text_of(item.content))
                case api.ReasoningItem():
                    reasoning = text_of(item.content) or text_of(item.summary)
                    yield Message("assistant", reasoning=reasoning)
                case api.FunctionCallItem():
                    yield _call(item, as_object(item.arguments))
                case api.CustomCallItem():
                    yield _call(item, {"input": item.input})
                case api.CallOutputItem():
                    yield Message("tool", text_of(item.output), tool_call_id=item.call_id)
                case api.AdditionalTools():
                    for tool in item.tools:
                        self._add_tool(tool)

    def _allowed_names(self, allowed: api.AllowedTools) -> Iterator[str]:
        for tool in allowed.tools:
            if isinstance(tool, api.AllowedNamespace):
                yield from (key for key, it in self.declared.items() if it.namespace == tool.name)
            elif isinstance(tool, api.AllowedTool):
                yield _flat_name(tool.namespace, tool.name)


def _call(item: api.FunctionCallItem | api.CustomCallItem, arguments: Json) -> Message:
    call = ToolCall(item.call_id, _flat_name(item.namespace, item.name), arguments)
    return Message("assistant", tool_calls=[call])


def _join_assistant_items(messages: Iterator[Message]) -> Iterator[Message]:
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


def _custom_tool(spec: api.CustomTool) -> Tool:
    """A tool that takes free text, as a function with that one argument."""
    definition = spec.to_tool().definition | {"parameters": _CUSTOM_PARAMETERS}
    if isinstance(form := spec.format, api.GrammarFormat):
        grammar = f"The input must match this {form.syntax} grammar:\n{form.definition}"
        definition["description"] = f"{spec.description}\n{grammar}".strip()
    return Tool(definition)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
