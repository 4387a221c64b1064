"""What a parser makes of the model's output."""

from typing import Literal, NamedTuple

Prose = Literal["reasoning", "content"]


class Piece(NamedTuple):
    """New text of one kind. A "call" holds a tool's name, and its "arguments" follow as JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class PieceWriter:
    """Collects pieces, leaving out the white space that only sets markup apart from prose."""

    def __init__(self, max_calls: int | None = None) -> None:
        self._pieces: list[Piece] = []
        self._max_calls = max_calls
        self._calls = 0
        self._held_space: dict[Prose, list[str]] = {"reasoning": [], "content": []}
        self._begun: set[Prose] = set()
        self._after_markup = False

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def markup(self) -> None:
        """Note that markup stood here."""
        self._after_markup = True

    def reasoning(self, text: str) -> None:
        self._prose("reasoning", text)

    def content(self, text: str) -> None:
        self._prose("content", text)

    def call(self, name: str) -> None:
        self._calls += 1
        self.markup()
        if self._within_limit:
            self._pieces.append(Piece("call", name))

    def arguments(self, text: str) -> None:
        if text and self._within_limit:
            self._pieces.append(Piece("arguments", text))

    def close(self) -> None:
        if not self._after_markup and (space := "".join(self._held_space["content"])):
            self._pieces.append(Piece("content", space))

    @property
    def _within_limit(self) -> bool:
        return self._max_calls is None or self._calls <= self._max_calls

    def _prose(self, kind: Prose, text: str) -> None:
        body = text.rstrip()
        if not body:
            self._held_space[kind].append(text)
            return
        spaced = "".join(self._held_space[kind]) + body
        if self._after_markup and kind not in self._begun:
            words = spaced.lstrip()
            _, newline, indent = spaced[: -len(words)].rpartition("\n")
            spaced = indent + words if newline else words
        self._pieces.append(Piece(kind, spaced))
        self._held_space[kind] = [text[len(body) :]]
        self._begun.add(kind)
        self._after_markup = False
