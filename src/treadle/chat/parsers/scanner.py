"""Reading text that arrives in pieces, as if it were all there.

Each method is a generator that suspends until it has seen enough to decide. A parser that is
built from them with `yield from` cannot tell where the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from treadle.text.partial_match import start_of_partial

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_MAX_REREADS = 16  # of each character, on average


class CutOffError(Exception):
    """The text that would decide is missing, because the reply ran out of room."""


def discard(text: str) -> None:
    """An `Emit` for text that nobody needs."""


class Scanner:
    def __init__(self) -> None:
        self._earlier: list[str] = []  # what came before `_text`, for `rewind`
        self._offset = 0  # its length
        self._text = ""
        self._index = 0
        self._furthest = 0
        self._reread = 0
        self._ended = False
        self._cut = False

    def feed(self, text: str) -> None:
        self._earlier.append(self._text[: self._index])
        self._offset += self._index
        self._text, self._index = self._text[self._index :] + text, 0

    def end(self, *, cut: bool) -> None:
        """No more text will come. If it was `cut` off, a wait for more raises `CutOffError`."""
        self._ended, self._cut = True, cut

    @property
    def position(self) -> int:
        return self._offset + self._index

    @property
    def may_backtrack(self) -> bool:
        """Asked before each guess that may read far, so that work stays linear in the text."""
        return self._reread <= _MAX_REREADS * self._furthest

    @property
    def may_look_far(self) -> bool:
        """The same for a guess that is only a repair, which must leave room for the others."""
        return 2 * self._reread <= _MAX_REREADS * self._furthest

    def rewind(self, position: int) -> None:
        self._furthest = max(self._furthest, self.position)
        self._reread += self.position - position
        parts = [self._text]
        while position < self._offset:
            parts.append(self._earlier.pop())
            self._offset -= len(parts[-1])
        self._text, self._index = "".join(reversed(parts)), position - self._offset

    def take(self, count: int | None = None) -> str:
        """Take `count` characters that are known to be there, or all that are."""
        text = self._text[self._index : None if count is None else self._index + count]
        self._index += len(text)
        return text

    def lookahead(self, parse: Parse[T], *, if_cut: T | None = None) -> Parse[T]:
        """The result of `parse`, with nothing taken."""
        start = self.position
        try:
            result = yield from parse
        except CutOffError:
            if if_cut is None:
                raise
            result = if_cut
        self.rewind(start)
        return result

    def peek(self, count: int = 1) -> Parse[str]:
        """The next characters, of which there are fewer only at the end."""
        while self._index + count > len(self._text) and (yield from self._wait()):
            pass
        return self._text[self._index : self._index + count]

    def span(self, pattern: re.Pattern[str]) -> Parse[str]:
        """Take the run of characters that `pattern`, a starred character class, matches."""
        parts = []
        while (yield from self.peek()):
            match = pattern.match(self._text, self._index)
            if not match or not match.group():
                break
            parts.append(self.take(len(match.group())))
        return "".join(parts)

    def space(self) -> Parse[str]:
        return self.span(_SPACE)

    def sees(self, *literals: str) -> Parse[str]:
        """The first of `literals` that comes next, or ""."""
        for literal in literals:
            while literal.startswith(ahead := self._text[self._index : self._index + len(literal)]):
                if ahead == literal:
                    return literal
                if not (yield from self._wait()):
                    break
        return ""

    def accept(self, *literals: str) -> Parse[str]:
        """Take the first of `literals` that comes next."""
        return self.take(len((yield from self.sees(*literals))))

    def token(self, *literals: str) -> Parse[str]:
        """As `accept`, with any white space before the literal."""
        start = self.position
        yield from self.space()
        if not (literal := (yield from self.accept(*literals))):
            self.rewind(start)
        return literal

    def until(self, markers: tuple[str, ...], emit: Emit) -> Parse[str]:
        """Emit the text before the first marker, and return that, untaken. "" at the end."""
        pattern, is_open = _any_of(markers), True
        while True:
            match = pattern.search(self._text, self._index)
            end = start_of_partial(self._text, self._index, markers) if is_open else len(self._text)
            marker = match.group() if match and match.start() < end else ""
            if text := self.take((match.start() if match and marker else end) - self._index):
                emit(text)
            if marker or not is_open:
                return marker
            is_open = yield from self._wait()

    def _wait(self) -> Parse[bool]:
        """Suspend until there may be more text. False if there will be none."""
        if self._cut:
            raise CutOffError
        if self._ended:
            return False
        yield
        return True


def run_on(text: str, parser: Callable[[Scanner], Parse[T]]) -> T:
    """Parse a text that is all there."""
    scanner = Scanner()
    scanner.feed(text)
    scanner.end(cut=False)
    try:
        next(parser(scanner))
    except StopIteration as stop:
        result: T = stop.value
    return result


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
