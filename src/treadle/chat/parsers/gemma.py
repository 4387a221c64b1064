"""Gemma 4's notation for a call's arguments: JSON with bare keys, and strings between markers."""

import re
from typing import Any

import msgspec

from treadle.chat.parsers.notation import ANNOTATIONS, PYTHON_WORDS, dump, listed_properties
from treadle.chat.parsers.scanner import Emit, Parse, Scanner
from treadle.grammar.lark import LarkBuilder

QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"[^:,<{}\[\]]*")
_BARE_VALUE = re.compile(r"[^,<}\]]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}
_OBJECT_KEYS = {"properties", "required", "additionalProperties"}


def write_value(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{write_value(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(write_value, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else dump(value)


def read_object(scanner: Scanner, emit: Emit) -> Parse[None]:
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


def value_rule(lark: LarkBuilder, schema: Any, strict: bool) -> str | None:
    """The grammar of a value in this notation. None if only JSON can be held to the schema."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind in ("integer", "number", "boolean", "null"):
        return lark.arguments(schema, strict)
    limits = schema.keys() - ANNOTATIONS if kind else None
    if kind == "string" and not limits:
        return f"{lark.text(QUOTE)} {lark.anything_through(QUOTE)}"
    if kind == "string" and limits == {"enum"} and isinstance(schema["enum"], list):
        options = [lark.text(write_value(option)) for option in schema["enum"]]
        return lark.one_of(options) if options else None
    if kind == "array" and limits == {"items"}:
        item = value_rule(lark, schema["items"], strict)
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
        if (value := value_rule(lark, properties[key], strict)) is None:
            return None
        name = key if re.fullmatch(r"[\w$.-]+", key) else write_value(key)
        member = lark.rule(f"{lark.text(f'{name}:')} {value}")
        if key in required:
            alone, rest = lark.rule(f"{member} {rest}"), lark.rule(f'"," {member} {rest}')
        else:
            alone = lark.rule(f"{member} {rest} | {alone}" if alone else f"{member}?")
            rest = lark.rule(f'("," {member})? {rest}')
    return lark.rule(f'"{{" {alone} "}}"')
