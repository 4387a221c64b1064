"""Reading text that arrives in pieces, as if it were all there.

Each method is a generator that suspends until it has seen enough to decide. A parser that is
built from them with `yield from` cannot tell where the text was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from treadle.text.partial_match import start_of_partial

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_JSON_STRUCTURE = re.compile(r'[][{}"]')
_JSON_STRING_END = re.compile(r'["\\]')


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._mark: int | None = None
        self._ended = False
        self._cut = False

    def feed(self, text: str) -> None:
        start = self._position if self._mark is None else self._mark
        self._text = self._text[start:] + text
        self._position -= start
        if self._mark is not None:
            self._mark = 0

    def end(self, *, cut: bool) -> None:
        """No more text will come. If it was `cut` off, half a marker is dropped, not shown."""
        self._ended, self._cut = True, cut

    @property
    def was_cut_here(self) -> bool:
        return self._cut and self._position == len(self._text)

    def mark(self) -> None:
        """Remember this place, until `rewind` goes back to it or `commit` forgets it."""
        self._mark = self._position

    def commit(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        if self._mark is not None:
            self._position, self._mark = self._mark, None

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def span(self, pattern: re.Pattern[str]) -> Parse[str]:
        """Take the run of characters that `pattern`, a starred character class, matches."""
        parts = []
        while (yield from self.peek()):
            match = pattern.match(self._text, self._position)
            if not match or not match.group():
                break
            parts.append(match.group())
            self._position = match.end()
        return "".join(parts)

    def space(self) -> Parse[str]:
        return self.span(_SPACE)

    def accept(self, literal: str) -> Parse[bool]:
        """Take `literal` if it comes next."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal or not literal.startswith(ahead):
                break
            if self._ended:
                self._position += len(ahead) if self._cut else 0
                return False
            yield
        self._position += len(literal) if ahead == literal else 0
        return ahead == literal

    def token(self, literal: str) -> Parse[bool]:
        """Skip white space, then take `literal` if it comes next."""
        yield from self.space()
        return (yield from self.accept(literal))

    def until(self, markers: Sequence[str], emit: Emit) -> Parse[str | None]:
        """Emit the text before the first marker, and take and return that. None at the end."""
        while True:
            found = [(at, m) for m in markers if (at := self._text.find(m, self._position)) >= 0]
            if found:
                at, marker = min(found)
                self._emit_to(at, emit)
                self._position += len(marker)
                return marker
            held = start_of_partial(self._text, self._position, markers)
            if self._ended:
                self._emit_to(held if self._cut else len(self._text), emit)
                self._position = len(self._text)
                return None
            self._emit_to(held, emit)
            yield

    def json_value(self, emit: Emit) -> Parse[bool]:
        """Emit the JSON object, array or string that comes next. False if it never closes."""
        depth, in_string = 0, False
        while (yield from self.peek()):
            pattern = _JSON_STRING_END if in_string else _JSON_STRUCTURE
            match = pattern.search(self._text, self._position)
            self._emit_to(match.end() if match else len(self._text), emit)
            character = match.group() if match else ""
            if character == "\\" and (yield from self.peek()):
                self._emit_to(self._position + 1, emit)
            elif character == '"':
                in_string = not in_string
            depth += (character in ("{", "[")) - (character in ("}", "]"))
            if match and depth <= 0 and not in_string:
                return True
        return False

    def _emit_to(self, end: int, emit: Emit) -> None:
        if end > self._position:
            text, self._position = self._text[self._position : end], end
            emit(text)
