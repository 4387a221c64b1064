"""One element per argument: Qwen3-Coder and Qwen3.5."""

import re
from typing import Any

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import (
    ANNOTATIONS,
    arguments_schema,
    closed_properties,
    dump,
)
from treadle.chat.parsers.scanner import Emit, Parse, Scanner, discard
from treadle.chat.parsers.schema import Schema
from treadle.chat.parsers.tool_format import ToolFormat, json_call_rule
from treadle.chat.parsers.values import UnquotedValue
from treadle.grammar.lark import LarkBuilder

FUNCTION, _PARAMETER = "<function", "<parameter"
CLOSING_TAGS = _END_PARAMETER, _END_FUNCTION = "</parameter>", "</function>"
_CALL_EDGES = (_END_FUNCTION, "</tool_call>", FUNCTION, "<tool_call>")
_BARE_FUNCTION = "function="
_BLANKS = re.compile(r"[ \t]*")
_KEY = re.compile(r"[^<>=\r\n]*")
_REPEAT_DISTANCE = 256


class QwenXml(ToolFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)
    loose_openers = (FUNCTION,)
    leftovers = CLOSING_TAGS

    def read(self, reader: CallReader) -> Parse[bool]:
        return read_either_body(reader)

    def write(self, call: ToolCall) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{_unquoted(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        parameters = self._parameter_rules(lark, tool)
        if parameters is None:
            body = json_call_rule(lark, tool, "arguments")
            return " ".join([lark.text("\n"), body, lark.text("\n</tool_call>")])
        head, tail = f"\n<function={tool.name}>\n", "</function>\n</tool_call>"
        return " ".join([lark.text(head), *parameters, lark.text(tail)])

    def _parameter_rules(self, lark: LarkBuilder, tool: Tool) -> list[str] | None:
        """None if only a JSON body can be held to this schema."""
        if not (listed := closed_properties(arguments_schema(tool))):
            return None
        (properties, required), rules = listed, []
        for key, value in properties.items():
            if (rule := self._value_rule(lark, value, tool.strict)) is None:
                return None
            head = lark.text(f"<parameter={key}>\n")
            rules.append(f"({head} {rule}){'' if key in required else '?'}")
        return rules

    def _value_rule(self, lark: LarkBuilder, schema: Any, strict: bool) -> str | None:
        end = "\n</parameter>\n"
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind in ("integer", "number", "boolean", "array", "object"):
            return f"{lark.arguments(schema, strict)} {lark.text(end)}"
        if kind != "string":
            return None
        limits = schema.keys() - ANNOTATIONS
        if limits == {"enum"} and isinstance(schema["enum"], list) and schema["enum"]:
            return lark.one_of([lark.text(f"{value}{end}") for value in schema["enum"]])
        return None if limits else lark.anything_through(end)


def read_either_body(reader: CallReader) -> Parse[bool]:
    """What follows `<tool_call>`. Models slip from XML into JSON and back, so both are read."""
    if (yield from reader.scanner.sees(FUNCTION, _BARE_FUNCTION)):
        return (yield from read_function(reader))
    return (yield from reader.calls())


def read_function(reader: CallReader) -> Parse[bool]:
    """`<function=name>`, with its arguments as elements or as one object."""
    scanner = reader.scanner
    if not (
        (yield from _tag_start(scanner, FUNCTION)) or (yield from scanner.accept(_BARE_FUNCTION))
    ):
        return False
    name = yield from reader.name()
    yield from scanner.token(">")
    yield from scanner.space()
    if (yield from scanner.sees("{", "(")):
        if not (yield from reader.call(name, (_END_FUNCTION,))):
            return False
        yield from scanner.token(">")
    else:
        has_body = yield from _is_at(scanner, _PARAMETER, _END_PARAMETER, *_CALL_EDGES)
        if not (has_body or reader.has_opener) or not (schema := reader.begin(name)):
            return False
        is_exact = reader.is_held_to_grammar(name)
        yield from _Parameters(scanner, schema, is_exact).read(reader.writer.arguments)
    while (yield from scanner.token(*CLOSING_TAGS)):
        pass
    return True


class _Parameters:
    """The elements of one call.

    Nothing is escaped in a value, and models forget closing tags. So a tag inside a value is
    either text or the value's end, and only what follows it can tell.
    """

    def __init__(self, scanner: Scanner, schema: Schema, is_exact: bool) -> None:
        self._scanner, self._schema, self._is_exact = scanner, schema, is_exact
        self._given: set[str] = set()
        self._newline = ""  # that sets the current value apart from its tags, if one does

    def read(self, emit: Emit) -> Parse[None]:
        scanner = self._scanner
        emit("{")
        while (key := (yield from self._next_key())) is not None:
            emit(f"{', ' if self._given else ''}{dump(key)}: ")
            self._given.add(key)
            self._newline = yield from scanner.accept("\n", "\r\n")
            value = UnquotedValue(self._schema.member(key), emit)
            if self._is_exact and self._newline:
                yield from scanner.until((f"\n{_END_PARAMETER}\n",), value.add)
            else:
                yield from self._value(key, value.add)
            value.close()
        emit("}")

    def _next_key(self) -> Parse[str | None]:
        """Skip what stands between elements, such as a doubled closing tag."""
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.until((_PARAMETER, *_CALL_EDGES), discard)) != _PARAMETER:
            scanner.rewind(start)
        return (yield from self._key())

    def _key(self) -> Parse[str | None]:
        if not (yield from _tag_start(self._scanner, _PARAMETER)):
            return None
        key = (yield from self._scanner.span(_KEY)).strip().strip("\"'")
        yield from self._scanner.accept(">", "=")
        return key

    def _value(self, key: str, emit: Emit) -> Parse[None]:
        scanner = self._scanner
        misspelled = {f"</{key}>", f"</parameter={key}>", "</parameter"} - {*CLOSING_TAGS}
        stops = self._stops(_END_PARAMETER, _PARAMETER, *_CALL_EDGES, *misspelled)
        while stop := (yield from scanner.until(stops, emit)):
            if stop.lstrip() in misspelled:
                scanner.take(len(stop))
                if (yield from scanner.lookahead(_is_at(scanner, _PARAMETER, *_CALL_EDGES))):
                    return
                emit(stop)
            elif length := (yield from scanner.lookahead(self._text_length(stop))):
                emit(scanner.take(length))
            else:
                return

    def _stops(self, *tags: str) -> tuple[str, ...]:
        return (*tags, *((self._newline or "\n") + tag for tag in tags))

    def _text_length(self, stop: str) -> Parse[int]:
        """How much, from the tag `stop` on, is still the value's text."""
        scanner, tag, start = self._scanner, stop.lstrip(), self._scanner.position
        otherwise = 0
        if tag == _PARAMETER:
            if (key := (yield from self._own_key(stop))) is None:
                return len(stop)
            if key in self._given or (yield from self._is_repeated(key)):
                otherwise = len(stop)
            elif key in self._schema.properties:
                return 0
        elif tag == FUNCTION:
            scanner.take(len(stop) - len(tag))
            if not (yield from _tag_start(scanner, tag)):  # such as C++'s <functional>
                return len(stop)
        else:
            scanner.take(len(stop))
        if tag == _END_PARAMETER:
            is_inline = self._newline and tag == stop
            followers = (_PARAMETER, *_CALL_EDGES, *([] if is_inline else [_END_PARAMETER]))
            if (yield from scanner.lookahead(_is_at(scanner, *followers), if_cut=True)):
                return 0
        end = yield from self._unmatched_end(tag)
        return end - start if end else otherwise

    def _own_key(self, stop: str) -> Parse[str | None]:
        """The key of an opening tag that is laid out like the call's own."""
        starts_line = self._scanner.take(len(stop) - len(_PARAMETER))
        key = yield from self._key()
        if not self._newline:
            return key
        if (yield from self._scanner.sees(self._newline + _END_PARAMETER)):
            return None
        return key if starts_line or (yield from self._scanner.sees(self._newline)) else None

    def _is_repeated(self, key: str) -> Parse[bool]:
        """Whether the next element has this key too, which shows that this one is quoted."""
        ahead = yield from self._scanner.lookahead(self._scanner.peek(_REPEAT_DISTANCE), if_cut="")
        return ahead.partition(_END_PARAMETER)[2].lstrip().startswith(f"{_PARAMETER}={key}>")

    def _unmatched_end(self, tag: str) -> Parse[int | None]:
        """The position of a `</parameter>` after `tag` that can only close the current value."""
        scanner, stops = self._scanner, self._stops(_END_PARAMETER, _PARAMETER, FUNCTION)
        depth, is_in_function = int(tag == _PARAMETER), tag == FUNCTION or tag not in _CALL_EDGES
        while scanner.may_look_far and (stop := (yield from scanner.until(stops, discard))):
            if stop.endswith(FUNCTION):
                is_in_function = True
            elif stop.endswith(_PARAMETER):
                key = yield from scanner.lookahead(self._own_key(stop))
                depth += is_in_function and key is not None
            elif (depth := depth - 1) < 0:
                return scanner.position
            scanner.take(len(stop))
        return None


def _tag_start(scanner: Scanner, tag: str) -> Parse[bool]:
    """Take `<tag=` or `<tag name=`."""
    start = scanner.position
    if (yield from scanner.accept(tag)):
        yield from scanner.span(_BLANKS)
        if (yield from scanner.accept("=", "name=", ":")):
            return True
    scanner.rewind(start)
    return False


def _is_at(scanner: Scanner, *tags: str) -> Parse[bool]:
    """Whether one of `tags`, or the end, comes after any white space."""
    yield from scanner.space()
    return not (yield from scanner.peek()) or bool((yield from scanner.sees(*tags)))


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)
