"""The one chat request that every chat API translates to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. Templates print `definition` as the client wrote it."""

    definition: dict[str, Any]  # name, description, parameters
    strict: bool = False

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def description(self) -> str:
        return str(self.definition.get("description", ""))

    @property
    def parameters(self) -> dict[str, Any]:
        return self.definition.get("parameters") or {}


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made in an earlier turn."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str = ""
    # Deferred tools that this message loads. They are described here, not at the prompt's top.
    loaded_tools: list[Tool] = field(default_factory=list)


@dataclass(kw_only=True)
class Chat:
    """A conversation, and what its next reply may be."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    allowed_tools: list[str] | None = None  # the names that may be called; None is all of them
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # a continued message never gets one
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    # Template variables that stand for an API's own fields. A template may refuse their values.
    template_hints: dict[str, Any] = field(default_factory=dict)
    separate_reasoning: bool = True

    @property
    def offered_tools(self) -> list[Tool]:
        """The tools that the prompt describes at its top."""
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        """The offered tools and the loaded ones, as far as they are allowed."""
        if self.tool_choice == "none":
            return []
        loaded = {tool.name: tool for message in self.messages for tool in message.loaded_tools}
        tools = [*(tool for tool in self.tools if tool.name not in loaded), *loaded.values()]
        allowed = None if self.allowed_tools is None else set(self.allowed_tools)
        return [tool for tool in tools if allowed is None or tool.name in allowed]

    def force_call(self, name: str) -> None:
        """Make the reply exactly one call of this tool."""
        self.tool_choice, self.allowed_tools, self.parallel_tool_calls = "required", [name], False

    def hint_effort(self, effort: str | None) -> None:
        if effort:
            self.template_hints |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def read_arguments(text: str) -> dict[str, Any]:
    """Read a call's arguments. Of a call that was cut off, keep those that are whole."""
    try:
        value = from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
