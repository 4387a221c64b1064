"""The tools of a `/v1/responses` request. The model knows each as a function with a flat name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from treadle.chat.conversation import Chat, Tool
from treadle.frontend.fields import Body, Skipped, field_error
from treadle.limits import MAX_NAMESPACE_CHARS
from treadle.server.openai import responses_items as api

_SEARCH = "tool_search"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: Literal["function", "custom", "tool_search"] = "function"
    is_deferred: bool = False


class Toolbox:
    """Follows the tools through a conversation, and tells `chat` of each change."""

    def __init__(self, chat: Chat, specs: list[api.AnyTool]) -> None:
        self.declared: dict[str, DeclaredTool] = {}
        self._chat = chat
        self._tools: dict[str, Tool] = {}
        self._members: defaultdict[str | None, dict[str, None]] = defaultdict(dict)
        self._repeated_chars = 0
        chat.tools = self.declare(specs)
        self._at_top = set(self._tools)

    def declare(self, specs: Iterable[api.AnyTool]) -> list[Tool]:
        return [tool for spec in specs for tool in self._declare(spec)]

    def add(self, specs: list[api.AnyTool], *, at_top: bool) -> None:
        tools = self.declare(specs)
        if not at_top:
            self._chat.load_tools([tool for tool in tools if not self._is_deferred(tool)])
            return
        for tool in tools:
            if tool.name not in self._at_top:
                self._at_top.add(tool.name)
                self._chat.tools.append(tool)

    def update(self, update: api.ToolUpdate) -> None:
        entries = [*update.add, *(update.replace or [])]
        defined = self.declare(entry.definition for entry in entries if entry.definition)
        pointed = self.names(entry.reference for entry in entries if entry.reference)
        added = dict.fromkeys([*(tool.name for tool in defined), *pointed])
        removed = self.names(update.remove)
        if update.replace is not None:
            self._charge(sum(map(len, self._tools)), update)
            removed = [name for name in self._tools if name not in added]
        self._chat.withdraw_tools([name for name in removed if name in self._tools])
        self._chat.load_tools([self._tools[name] for name in added if name in self._tools])

    def settle(self) -> None:
        """Take deferred tools off the prompt's top, once it is known that they can be found."""
        chat = self._chat
        chat.deferred_tools = [tool for tool in chat.tools if self._is_deferred(tool)]
        chat.tools = [tool for tool in chat.tools if not self._is_deferred(tool)]

    def names(self, pointers: Iterable[api.ToolPointer]) -> list[str]:
        names: list[str] = []
        for pointer in pointers:
            if isinstance(pointer, api.NamespaceByName):
                self._charge(sum(map(len, self._members[pointer.name])), pointer)
                names += self._members[pointer.name]
            elif isinstance(pointer, api.ToolByName):
                names.append(flat_name(pointer.namespace, pointer.name))
            elif pointer.type == _SEARCH and _SEARCH in self._tools:
                names.append(_SEARCH)
        return names

    def _is_deferred(self, tool: Tool) -> bool:
        """Only a client's search can load a tool. OpenAI's own does not run here."""
        search = self.declared.get(_SEARCH)
        return bool(search and search.type == _SEARCH and self.declared[tool.name].is_deferred)

    def _declare(self, spec: api.AnyTool, group: api.Namespace | None = None) -> Iterator[Tool]:
        if isinstance(spec, api.Namespace):
            self._charge(len(spec.tools) * (len(spec.name) + len(spec.description)), spec)
            for member in spec.tools:
                yield from self._declare(member, spec)
        elif isinstance(spec, api.ToolSearch):
            if spec.execution == "client":
                yield self._keep(_search_tool(spec), DeclaredTool(_SEARCH, type=spec.type))
        elif not isinstance(spec, Skipped):
            tool = _custom_tool(spec) if isinstance(spec, api.CustomTool) else spec.to_tool()
            namespace = group.name if group else None
            if group:
                about = f"{group.description}\n{tool.description}"
                flat = {"name": flat_name(namespace, tool.name), "description": about.strip()}
                tool = replace(tool, definition=tool.definition | flat)
            declared = DeclaredTool(spec.name, namespace, spec.type, spec.defer_loading)
            yield self._keep(tool, declared)

    def _keep(self, tool: Tool, declared: DeclaredTool) -> Tool:
        self._tools[tool.name], self.declared[tool.name] = tool, declared
        self._members[declared.namespace][tool.name] = None
        return tool

    def _charge(self, chars: int, cause: Body) -> None:
        """Count text that is about to be repeated, before it is."""
        self._repeated_chars += chars
        if self._repeated_chars > MAX_NAMESPACE_CHARS:
            raise field_error(
                cause.json_path,
                "is too large: with their names and descriptions repeated for each member, "
                f"groups of tools may have {MAX_NAMESPACE_CHARS} characters",
            )


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _search_tool(spec: api.ToolSearch) -> Tool:
    schema = spec.parameters if isinstance(spec.parameters, dict) else {}
    about = spec.description or "Find further tools."
    parameters = schema or {"type": "object", "properties": {}}
    return Tool({"name": _SEARCH, "description": about, "parameters": parameters})


def _custom_tool(spec: api.CustomTool) -> Tool:
    """A tool that takes free text, as a function with that one argument."""
    definition = spec.to_tool().definition | {"parameters": _CUSTOM_PARAMETERS}
    if isinstance(form := spec.format, api.GrammarFormat):
        grammar = f"The input must match this {form.syntax} grammar:\n{form.definition}"
        definition["description"] = f"{spec.description}\n{grammar}".strip()
    return Tool(definition)
