"""What a chat template can express, found by rendering small conversations with it."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from treadle.chat.conversation import Tool
from treadle.chat.formats import tool_formats
from treadle.chat.parsers.reply import REASONING_TAGS, ReasoningTags, ReplyParser, ReplySyntax
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.chat.templates.jinja import ChatTemplate

_Turn = dict[str, Any]
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOL = Tool({"name": "probe_tool", "description": "probe-purpose", "parameters": _PARAMETERS})
_TOOLS = [{"type": "function", "function": _TOOL.definition}]
_SYSTEM, _LATE_SYSTEM = ({"role": "system", "content": f"probe-system-{i}"} for i in range(2))
_USER, _NEXT_USER = ({"role": "user", "content": f"probe-user-{i}"} for i in range(2))
_ASSISTANT = {"role": "assistant", "content": "probe-assistant"}


@dataclass(frozen=True, kw_only=True)
class Traits:
    tool_format: ToolFormat
    reasoning_tags: ReasoningTags | None
    system: bool
    late_system: bool
    user_after_user: bool
    empty_reply: bool
    lists_tools: bool  # and asks for calls in `tool_format`
    shows_calls: bool  # and their results
    parallel_calls: bool
    text_beside_calls: bool
    any_call_id: bool  # Mistral's early templates insist on nine characters
    user_after_result: bool


def probe(template: ChatTemplate, tool_call_parser: str, reasoning_parser: str) -> Traits:
    def shows(*turns: _Turn, tools: list[_Turn] | None = None) -> bool:
        """Whether every turn's text is printed, and in order."""
        text = _render(template, list(turns), tools)
        places = [text.find(turn["content"]) for turn in turns if turn["content"]]
        return -1 not in places and places == sorted(places)

    one_call = [_USER, _calling("probecal1"), _result("probecal1")]
    two_calls = [
        _USER,
        _calling("probecal1", "probecal2"),
        *map(_result, ["probecal1", "probecal2"]),
    ]
    spoken_call = [_USER, _calling("probecal1") | _ASSISTANT, _result("probecal1")]
    long_id = [_USER, _calling("call_0123456789"), _result("call_0123456789")]
    offer, history = _render(template, [_USER], _TOOLS), _render(template, one_call, _TOOLS)
    formats = tool_formats(template.source)
    own_format = formats.get(tool_call_parser) or _detect_format(formats, offer, history)
    # A template whose calls we cannot read is treated like one that knows no tools.
    uses_tools = own_format is not None or tool_call_parser == "none"
    return Traits(
        tool_format=own_format or formats["hermes"],
        reasoning_tags=_reasoning_tags(template.source, reasoning_parser),
        system=_SYSTEM["content"] in _render(template, [_SYSTEM, _USER]),
        late_system=shows(_SYSTEM, _USER, _ASSISTANT, _LATE_SYSTEM, _NEXT_USER)
        and shows(_SYSTEM, _USER, _LATE_SYSTEM),
        user_after_user=shows(_USER, _NEXT_USER),
        empty_reply=shows(_USER, _ASSISTANT | {"content": ""}, _NEXT_USER),
        lists_tools=uses_tools and "probe-purpose" in offer,
        shows_calls=uses_tools and "probe-value" in history and shows(*one_call, tools=_TOOLS),
        parallel_calls=_render(template, two_calls, _TOOLS).count("probe-value") == 2,
        text_beside_calls=shows(*spoken_call, tools=_TOOLS),
        any_call_id=shows(*long_id, tools=_TOOLS),
        user_after_result=shows(*one_call, _NEXT_USER, tools=_TOOLS),
    )


def _detect_format(formats: dict[str, ToolFormat], offer: str, history: str) -> ToolFormat | None:
    """The format whose parser reads back the call that the template printed."""
    if "probe-value" not in history:
        is_hermes = "<tool_call>" in offer and '"arguments"' in offer
        return formats["hermes"] if is_hermes else None
    tagged = formats["qwen3_coder" if "<function=probe_tool>" in history else "hermes"]
    for tool_format in (tagged, formats["gemma4"], formats["mistral"], formats["llama3"]):
        opener = '{"name"' if tool_format.opener_is_optional else tool_format.opener
        start = history.rfind(opener, history.find(_USER["content"]), history.find("probe-value"))
        parser = ReplyParser(ReplySyntax(tool_format=tool_format, tools=[_TOOL]))
        pieces = parser.feed(history[start:]) if start >= 0 else []
        arguments = "".join(piece.text for piece in pieces if piece.kind == "arguments")
        is_read = ("call", _TOOL.name) in pieces and "probe-value" in arguments
        if is_read and (opener == tool_format.opener or '"parameters"' in history[start:]):
            return tool_format
    return None


def _reasoning_tags(source: str, reasoning_parser: str) -> ReasoningTags | None:
    if reasoning_parser != "auto":
        return REASONING_TAGS.get(reasoning_parser)
    known = REASONING_TAGS.values()
    return next((tags for tags in known if tags.open in source or tags.close in source), None)


def _render(template: ChatTemplate, turns: list[_Turn], tools: list[_Turn] | None = None) -> str:
    try:
        return template.render(turns, tools)
    except TemplateError:
        return ""


def _calling(*call_ids: str) -> _Turn:
    function = {"name": _TOOL.name, "arguments": {"probe_key": "probe-value"}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(call_id: str) -> _Turn:
    return {"role": "tool", "content": "probe-result", "tool_call_id": call_id}
