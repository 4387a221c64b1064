"""The parts of a tool call that formats share: its name, its arguments, and JSON around both.

Each reader says whether it found a call. Until it knows, it emits nothing, so that its caller
can rewind and show the text as prose.
"""

import re
from collections.abc import Sequence

from treadle.chat.conversation import Tool
from treadle.chat.parsers.notation import dump
from treadle.chat.parsers.pieces import PieceWriter
from treadle.chat.parsers.scanner import Parse, Scanner, run_on
from treadle.chat.parsers.schema import Schema
from treadle.chat.parsers.strings import read_quoted
from treadle.chat.parsers.values import ValueReader

_NAME_KEYS = ("name", "function", "tool", "tool_name", "function_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_OTHER_KEYS = ("type", "id")
_NAME = re.compile(r"[^\s<>(){}\[\]\"'`,;=]*")
_PLAIN_NAME = re.compile(r"[\w.:-]*", re.ASCII)  # short in any script, so that prose streams
_LANGUAGE = re.compile(r"\w*")
_WRAPPERS = {"```": "```"} | {
    f"<{tag}>": f"</{tag}>" for tag in ("tools", "tool_calls", "function_call", "function_calls")
}


class CallReader:
    def __init__(
        self, scanner: Scanner, writer: PieceWriter, tools: Sequence[Tool], is_exact: bool
    ) -> None:
        self.scanner, self.writer = scanner, writer
        self.has_opener = False
        self._tools = {tool.name: tool for tool in tools}
        self._schemas: dict[str, Schema] = {}
        self._is_exact = is_exact
        self._needs_known_name = False
        self._terminators: tuple[str, ...] = ()
        self._wrapper_ends: set[str] = set()
        self._last_begun = -1

    def prepare(self, terminators: tuple[str, ...], *, has_opener: bool) -> None:
        """Start on what may be a call. With no opener, only a tool's name can show that it is."""
        self._terminators = terminators
        self.has_opener, self._needs_known_name = has_opener, not has_opener

    def require_known_name(self) -> None:
        self._needs_known_name = True

    def knows(self, name: str) -> bool:
        return self._resolve(name) in self._tools

    def is_held_to_grammar(self, name: str) -> bool:
        return self._is_exact or (name in self._tools and self._tools[name].strict)

    def is_begun_after(self, position: int) -> bool:
        return self._last_begun > position

    @property
    def is_wrapped(self) -> bool:
        return bool(self._wrapper_ends)

    def open_wrapper(self) -> Parse[str]:
        """Take the start of a code fence, or of a tag that models invent around calls."""
        if wrapper := (yield from self.scanner.token(*_WRAPPERS)):
            self._wrapper_ends.add(_WRAPPERS[wrapper])
            yield from self.scanner.span(_LANGUAGE)
            yield from self.scanner.space()
        return wrapper

    def close_wrapper(self) -> Parse[bool]:
        end = yield from self.scanner.accept(*self._wrapper_ends)
        self._wrapper_ends.discard(end)
        return bool(end)

    def forget_wrapper(self) -> None:
        self._wrapper_ends.clear()

    def name(self) -> Parse[str]:
        yield from self.scanner.space()
        quoted = (yield from read_quoted(self.scanner)) if self.has_opener else None
        if quoted is not None:
            return quoted
        quote = yield from self.scanner.accept('"', "'")
        name = yield from self.scanner.span(_NAME if self.has_opener else _PLAIN_NAME)
        yield from self.scanner.accept(quote)
        return name.rstrip(":")

    def begin(self, written: str) -> Schema | None:
        """Emit a call's name, and return the schema of its arguments. None if it is no call."""
        if not (name := self._resolve(written)):
            return None
        self._last_begun = self.scanner.position
        self.writer.call(name)
        return self._schema(name)

    def call(self, name: str, terminators: tuple[str, ...] = ()) -> Parse[bool]:
        """A call whose arguments come next."""
        if schema := self.begin(name):
            values = ValueReader(self.scanner, self._terminators + terminators)
            yield from values.arguments(schema, self.writer.arguments)
        return bool(schema)

    def call_if_bracketed(self, name: str) -> Parse[bool]:
        """The rest of `name{...}` or `name(...)`. A known tool may go without the brackets."""
        if not self._resolve(name):
            return False
        yield from self.scanner.space()
        if (yield from self.scanner.sees("{", "(")):
            return (yield from self.call(name))
        if not self.has_opener or not self.knows(name):
            return False
        if (yield from self.scanner.peek()) and not (
            yield from self.scanner.sees(*self._terminators)
        ):
            return False
        return (yield from self.call(name))

    def calls(self) -> Parse[bool]:
        """Calls as JSON objects or in Python's notation, in a list or one after another."""
        scanner = self.scanner
        is_list = bool((yield from scanner.accept("[")))
        if not (yield from self._one_call(is_list)):
            return False
        while True:
            start = scanner.position
            while (yield from scanner.token(",", ";", "}")):
                pass
            if not scanner.may_backtrack or not (yield from self._one_call(is_list)):
                scanner.rewind(start)
                return True

    def _one_call(self, is_listed: bool) -> Parse[bool]:
        if (yield from self.scanner.token("{")):
            return (yield from self._json_call(ValueReader(self.scanner, self._terminators)))
        if not (is_listed or self.has_opener):
            return False
        name = (yield from self.name()).removesuffix(".call")  # as Llama calls its built-in tools
        return self.knows(name) and (yield from self.call_if_bracketed(name))

    def _json_call(self, values: ValueReader, is_nested: bool = False) -> Parse[bool]:
        """What follows the `{` of an object that has a name and arguments, in any order."""
        name, early, others, is_read = "", "", dict[str, str](), False
        yield from values.begin_object("}", Schema())
        while (key := (yield from values.next_key())) is not None:
            is_open = not is_read and not name
            if (
                is_open
                and key == "function"
                and not is_nested
                and (yield from self.scanner.token("{"))
            ):
                if not (is_read := (yield from self._json_call(values, is_nested=True))):
                    return False
            elif is_open and key in _NAME_KEYS:
                written = (yield from values.text()) or (yield from self.name())
                if not (name := self._resolve(written.strip())):
                    return False
                if not self._needs_known_name:
                    self.begin(name)
            elif not is_read and name and key in _ARGUMENT_KEYS:
                if self._needs_known_name:
                    self.begin(name)
                yield from values.arguments(self._schema(name), self.writer.arguments)
                is_read = True
            elif self._needs_known_name and not is_read and key not in _ARGUMENT_KEYS + _OTHER_KEYS:
                return False  # such as a tool's definition, or an answer in JSON
            else:
                parts: list[str] = []
                yield from values.value(Schema(), parts.append)
                others[key] = "".join(parts)
                early = others[key] if key in _ARGUMENT_KEYS else early
        if name and not is_read:
            if self._needs_known_name:
                self.begin(name)
            schema = self._schema(name)
            # Some models write the arguments beside the name.
            beside = (f"{dump(key)}: {others[key]}" for key in others if key in schema.properties)
            text = early or f"{{{', '.join(beside)}}}"
            run_on(text, lambda it: ValueReader(it).arguments(schema, self.writer.arguments))
        return is_read or bool(name)

    def _resolve(self, written: str) -> str:
        """The name to call, without a prefix such as `functions.`, or "" if this is no call."""
        bare = re.split("[.:]", written)[-1]
        name = bare if written not in self._tools and bare in self._tools else written
        if self._needs_known_name and name not in self._tools:
            return ""
        # Without its opener, a call has escaped the grammar that vouches for its arguments.
        return name if self.has_opener or not self.is_held_to_grammar(name) else ""

    def _schema(self, name: str) -> Schema:
        tool = self._tools.get(name)
        return self._schemas.setdefault(name, Schema(tool.parameters if tool else None))
