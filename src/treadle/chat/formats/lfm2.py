"""A Python list of calls, `[name(key=value)]`, between markers: LFM2 and LFM2.5."""

from typing import Any

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import ANNOTATIONS, arguments_schema, closed_properties, dump
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ListFormat
from treadle.grammar.lark import LarkBuilder


class Lfm2(ListFormat):
    opener = "<|tool_call_start|>"
    closer = "<|tool_call_end|>"
    markers = (opener, closer)
    cues = (opener, "List of tools: <|tool_list_start|>", "List of tools: [")

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner, is_call = reader.scanner, False
        if not reader.has_opener or (yield from scanner.sees("{", "[{")):
            return (yield from reader.calls())
        yield from scanner.accept("[")
        while not is_call or (yield from scanner.token(",")):
            start = scanner.position
            if not (yield from reader.call_if_bracketed((yield from reader.name()))):
                scanner.rewind(start)
                break
            is_call = True
        return is_call

    def write_item(self, call: ToolCall) -> str:
        arguments = (f"{_key(key)}={_value(value)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(arguments)})"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        schema = arguments_schema(tool)
        listed = closed_properties(schema)
        if listed and all(
            isinstance(it, dict) and "$ref" not in dump(it) for it in listed[0].values()
        ):
            properties, required = listed
            members = {
                key: f"{lark.text(f'{_key(key)}=')} {_value_rule(lark, value, tool.strict)}"
                for key, value in properties.items()
            }
            arguments = lark.members(members, required, ", ")
        else:  # only one JSON object can be held to this schema
            arguments = lark.arguments(schema, tool.strict)
        return f'{lark.text(f"{tool.name}(")} {arguments} ")"'


def _key(key: str) -> str:
    return key if key.isidentifier() else dump(key)


def _value(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else dump(value)


def _value_rule(lark: LarkBuilder, schema: dict[str, Any], strict: bool) -> str:
    """JSON, and Python's words where the schema plainly allows their values."""
    limits, kind = schema.keys() - ANNOTATIONS, schema.get("type")
    options = schema["anyOf"] if limits == {"anyOf"} and not kind else []
    kinds = [] if limits else kind if isinstance(kind, list) else [kind]
    words = [
        lark.text(word)
        for word, name in (("True", "boolean"), ("False", "boolean"), ("None", "null"))
        if name in kinds or (isinstance(options, list) and {"type": name} in options)
    ]
    return lark.one_of([lark.arguments(schema, strict), *words])
