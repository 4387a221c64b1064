"""Reading the body of a tool call, written as JSON.

Each reader says whether it found a call. Until it knows the tool's name it emits nothing, so
that its caller can rewind and show the text as prose.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from treadle.chat.conversation import Tool
from treadle.chat.parsers.pieces import PieceWriter
from treadle.chat.parsers.scanner import Parse, Scanner

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_BARE_WORD = re.compile(r"[\w.+-]*")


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


def _as_string(raw: str) -> str | None:
    try:
        return msgspec.json.decode(raw, type=str)
    except ValueError:
        return None
