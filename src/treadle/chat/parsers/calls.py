"""Reading the body of a tool call, written as JSON or in Qwen's XML.

Each reader says whether it found a call. Until it knows the tool's name it emits nothing, so
that its caller can rewind and show the text as prose.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from treadle.chat.conversation import Tool
from treadle.chat.parsers.notation import PYTHON_WORDS, dump
from treadle.chat.parsers.pieces import PieceWriter
from treadle.chat.parsers.scanner import Parse, Scanner

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_BARE_WORD = re.compile(r"[\w.+-]*")
_XML_NAME = re.compile(r"[^<>\n]*")
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@dataclass
class CallReader:
    scanner: Scanner
    writer: PieceWriter
    tools: Mapping[str, Tool]

    def begin(self, name: str) -> None:
        self.scanner.commit()
        self.writer.call(name)

    def json_calls(self, *, known_only: bool = False) -> Parse[bool]:
        """One object with a name and arguments, or a list of them."""
        if not (yield from self.scanner.token("[")):
            return (yield from self._json_call(known_only))
        if not (yield from self._json_call(known_only)):
            return False
        while (yield from self.scanner.token(",")) and (yield from self._json_call(known_only)):
            pass
        yield from self.scanner.token("]")
        return True

    def json_arguments(self) -> Parse[None]:
        yield from self.scanner.space()
        if (yield from self.scanner.peek()) == "{":
            yield from self.scanner.json_value(self.writer.arguments)
        else:
            self._whole_arguments((yield from self._raw_value()))

    def xml_call(self) -> Parse[bool]:
        """What follows `<function=`."""
        name = yield from self._xml_name()
        if not name:
            return False
        self.begin(name)
        self.writer.arguments("{")
        separator = ""
        while (key := (yield from self._xml_key())) is not None:
            self.writer.arguments(f"{separator}{dump(key)}: ")
            separator = ", "
            if not (yield from self._xml_value(self._parameter_types(name, key))):
                return True
        if (yield from self.scanner.accept("</function>")) or not self.scanner.was_cut_here:
            self.writer.arguments("}")
        return True

    def _json_call(self, known_only: bool) -> Parse[bool]:
        if not (yield from self.scanner.token("{")):
            return False
        name, arguments, streamed = None, "", False
        while (key := (yield from self._json_key())) is not None:
            if name is None and key not in _CALL_KEYS:
                return False
            if key in _ARGUMENT_KEYS and name is not None and not streamed:
                yield from self.json_arguments()
                streamed = True
                continue
            value = yield from self._raw_value()
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key == "name" and name is None:
                name = _as_string(value)
                if not name or (known_only and name not in self.tools):
                    return False
                self.begin(name)
        if name is None:
            return False
        closed = yield from self.scanner.token("}")
        if not streamed and (arguments or closed or not self.scanner.was_cut_here):
            self._whole_arguments(arguments or "{}")
        return True

    def _json_key(self) -> Parse[str | None]:
        yield from self.scanner.token(",")
        yield from self.scanner.space()
        if (yield from self.scanner.peek()) != '"':
            return None
        key = _as_string((yield from self._raw_value()))
        return key if (yield from self.scanner.token(":")) else None

    def _raw_value(self) -> Parse[str]:
        yield from self.scanner.space()
        if (yield from self.scanner.peek()) not in ("{", "[", '"'):
            return (yield from self.scanner.span(_BARE_WORD))
        parts: list[str] = []
        yield from self.scanner.json_value(parts.append)
        return "".join(parts)

    def _whole_arguments(self, value: str) -> None:
        """Some models quote the object, and some write null for no arguments."""
        value = _as_string(value) or value
        if value.lstrip().startswith("{"):
            self.writer.arguments(value)
        elif not self.scanner.was_cut_here:
            self.writer.arguments("{}")

    def _xml_name(self) -> Parse[str | None]:
        name = yield from self.scanner.span(_XML_NAME)
        return name.strip() if (yield from self.scanner.accept(">")) else None

    def _xml_key(self) -> Parse[str | None]:
        if (yield from self.scanner.token("<parameter=")):
            return (yield from self._xml_name())
        return None

    def _xml_value(self, types: set[str]) -> Parse[bool]:
        """Strings, which may be whole files, are streamed. Other values wait for their end."""
        ends = ("\n</parameter>", "</parameter>")
        write = self.writer.arguments
        yield from self.scanner.accept("\n")
        if types == {"string"}:
            write('"')
            end = yield from self.scanner.until(ends, lambda text: write(dump(text)[1:-1]))
            rest = '"'
        else:
            parts: list[str] = []
            end = yield from self.scanner.until(ends, parts.append)
            rest = dump(_typed("".join(parts), types))
        if end is None and self.scanner.was_cut_here:
            return False
        write(rest)
        return True

    def _parameter_types(self, name: str, key: str) -> set[str]:
        schema = self.tools[name].parameters if name in self.tools else {}
        properties = schema.get("properties")
        return _declared_types(properties.get(key)) if isinstance(properties, dict) else set()


def _declared_types(schema: Any) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        types = [_declared_types(option) for option in options]
        return set().union(*types) if all(types) else set()
    declared = schema.get("type")
    if declared is None and isinstance(values := schema.get("enum"), list):
        return {name for value in values for name in _JSON_TYPES.get(type(value), {"string"})}
    names = declared if isinstance(declared, list) else [declared]
    return {name for name in names if isinstance(name, str)}


def _typed(text: str, types: set[str]) -> Any:
    """XML does not quote its values, so the tool's schema decides whether 7 is "7"."""
    try:
        value = msgspec.json.decode(PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    is_declared = types & _JSON_TYPES.get(type(value), set())
    return value if is_declared or "string" not in types else text


def _as_string(raw: str) -> str | None:
    try:
        return msgspec.json.decode(raw, type=str)
    except ValueError:
        return None
