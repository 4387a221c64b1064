"""Gemma 4's `call:name{key:value}`: JSON with bare keys, and strings between quote markers."""

import re
from typing import Any

import msgspec

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import (
    ANNOTATIONS,
    PYTHON_WORDS,
    arguments_schema,
    dump,
    listed_properties,
)
from treadle.chat.parsers.scanner import Emit, Parse, Scanner
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.grammar.lark import LarkBuilder

QUOTE = '<|"|>'
_NAME = re.compile(r"[^\s<{]*")
_BARE_KEY = re.compile(r"[^:,<{}\[\]]*")
_BARE_VALUE = re.compile(r"[^,<}\]]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}
_OBJECT_KEYS = {"properties", "required", "additionalProperties"}


class Gemma4(ToolFormat):
    opener = "<|tool_call>"
    markers = ("<|tool_call>", "<tool_call|>", QUOTE)
    separator = ""

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner = reader.scanner
        if not (yield from scanner.token("call:")):
            return False
        name = yield from scanner.span(_NAME)
        if not name or not (yield from scanner.token("{")):
            return False
        reader.begin(name)
        yield from _read_object(scanner, reader.writer.arguments)
        yield from scanner.token("<tool_call|>")
        return True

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


def _read_object(scanner: Scanner, emit: Emit) -> Parse[None]:
    """Emit what follows a `{` as JSON, which is valid unless the reply was cut off.

    Plain JSON is read too. The loop keeps its own stack, so no depth of brackets can harm it.
    """
    emit("{")
    closers, separator = ["}"], ""
    while closers:
        yield from scanner.token(",")
        if (yield from scanner.token(closers[-1])):
            emit(closers.pop())
            separator = ", "
            continue
        if closers[-1] == "}":
            if (key := (yield from _read_key(scanner))) is None:
                break
            emit(f"{separator}{dump(key)}: ")
            separator = ""
        yield from scanner.space()
        if (opener := (yield from scanner.peek())) in _CLOSERS:
            yield from scanner.accept(opener)
            emit(separator + opener)
            closers.append(_CLOSERS[opener])
            separator = ""
        elif (yield from _read_scalar(scanner, emit, separator)):
            separator = ", "
        elif closers[-1] == "}" and not scanner.was_cut_here:
            emit("null")
            separator = ", "
        else:
            break
    if closers and not scanner.was_cut_here:
        emit("".join(reversed(closers)))


def _read_key(scanner: Scanner) -> Parse[str | None]:
    parts: list[str] = []
    if (yield from scanner.accept(QUOTE)):
        yield from scanner.until([QUOTE], parts.append)
    elif (yield from scanner.peek()) == '"':
        parts.append((yield from _read_json_string(scanner)))
    else:
        parts.append((yield from scanner.span(_BARE_KEY)).strip())
    return "".join(parts) if (yield from scanner.token(":")) else None


def _read_scalar(scanner: Scanner, emit: Emit, lead: str) -> Parse[bool]:
    """Marked strings, which may be whole files, are streamed. False if no whole value came."""
    if (yield from scanner.accept(QUOTE)):
        emit(f'{lead}"')
        end = yield from scanner.until([QUOTE], lambda text: emit(dump(text)[1:-1]))
        lead, value, may_be_cut = "", '"', end is None
    elif (yield from scanner.peek()) == '"':
        value, may_be_cut = dump((yield from _read_json_string(scanner))), True
        yield from scanner.peek()
    elif word := (yield from scanner.span(_BARE_VALUE)).strip():
        word = PYTHON_WORDS.get(word, word)
        value, may_be_cut = word if _LITERAL.fullmatch(word) else dump(word), True
    else:
        return False
    if may_be_cut and scanner.was_cut_here:
        return False
    emit(lead + value)
    return True


def _read_json_string(scanner: Scanner) -> Parse[str]:
    parts: list[str] = []
    yield from scanner.json_value(parts.append)
    written = "".join(parts)
    try:
        return msgspec.json.decode(written, type=str)
    except ValueError:
        return written.strip('"')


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
    # Going backwards: `alone` is what may follow the brace, and `rest` what may follow a member.
    alone, rest = "", ""
    for key in sorted(properties, key=str.lower, reverse=True):
        if (value := _value_rule(lark, properties[key], strict)) is None:
            return None
        name = key if re.fullmatch(r"[\w$.-]+", key) else _write_value(key)
        member = lark.rule(f"{lark.text(f'{name}:')} {value}")
        if key in required:
            alone, rest = lark.rule(f"{member} {rest}"), lark.rule(f'"," {member} {rest}')
        else:
            alone = lark.rule(f"{member} {rest} | {alone}" if alone else f"{member}?")
            rest = lark.rule(f'("," {member})? {rest}')
    return lark.rule(f'"{{" {alone} "}}"')
