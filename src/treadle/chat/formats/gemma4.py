"""Gemma 4's `call:name{key:value}`: JSON with bare keys, and strings between quote markers."""

import re
from typing import Any

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import (
    ANNOTATIONS,
    arguments_schema,
    dump,
    listed_properties,
)
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.strings import RAW_QUOTE as QUOTE
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.grammar.lark import LarkBuilder

_OBJECT_KEYS = {"properties", "required", "additionalProperties"}


class Gemma4(ToolFormat):
    opener = "<|tool_call>"
    closer = "<tool_call|>"
    markers = (opener, closer, QUOTE)
    loose_openers = ("call:",)
    leftovers = ("<|tool_response>", "<tool_response|>", "<turn|>")
    separator = ""

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner = reader.scanner
        has_prefix = yield from scanner.accept("call:", "<call>")
        if not has_prefix and (not reader.has_opener or (yield from scanner.sees("{", "["))):
            return (yield from reader.calls())
        if not has_prefix and not (yield from scanner.accept(":", "call ")):
            reader.require_known_name()
        name = yield from reader.name()
        if has_prefix and reader.has_opener and reader.knows(name):
            return (yield from reader.call(name))
        return (yield from reader.call_if_bracketed(name))

    def write(self, call: ToolCall) -> str:
        return f"<|tool_call>call:{call.name}{_write_value(call.arguments)}<tool_call|>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        schema = arguments_schema(tool)
        body = _value_rule(lark, schema, tool.strict) or lark.arguments(schema, tool.strict)
        return " ".join([lark.text(f"call:{tool.name}"), body, lark.text("<tool_call|>")])


def _write_value(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_write_value(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write_value, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else dump(value)


def _value_rule(lark: LarkBuilder, schema: Any, strict: bool) -> str | None:
    """The grammar of a value in this notation. None if only JSON can be held to the schema."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind in ("integer", "number", "boolean", "null"):
        return lark.arguments(schema, strict)
    limits = schema.keys() - ANNOTATIONS if kind else None
    if kind == "string" and not limits:
        return f"{lark.text(QUOTE)} {lark.anything_through(QUOTE)}"
    if kind == "string" and limits == {"enum"} and isinstance(schema["enum"], list):
        options = [lark.text(_write_value(option)) for option in schema["enum"]]
        return lark.one_of(options) if options else None
    if kind == "array" and limits == {"items"}:
        item = _value_rule(lark, schema["items"], strict)
        return item and lark.rule(f'"[" ({item} ("," {item})*)? "]"')
    if kind == "object" and schema.keys() - ANNOTATIONS <= _OBJECT_KEYS:
        return _object_rule(lark, schema, strict)
    return None


def _object_rule(lark: LarkBuilder, schema: dict[str, Any], strict: bool) -> str | None:
    """The listed members, in the alphabetical order in which the model was taught to write."""
    if not (listed := listed_properties(schema)):
        return None
    properties, required = listed
    if schema.get("additionalProperties") or not (properties or "additionalProperties" in schema):
        return None
    members = {}
    for key in sorted(properties, key=str.lower):
        if (value := _value_rule(lark, properties[key], strict)) is None:
            return None
        name = key if re.fullmatch(r"[\w$.-]+", key) else _write_value(key)
        members[key] = f"{lark.text(f'{name}:')} {value}"
    return lark.rule(f'"{{" {lark.members(members, required, ",")} "}}"')
