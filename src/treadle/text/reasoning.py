"""Telling a reply's reasoning from its answer as it arrives, since stops are for the answer."""

import re
from collections.abc import Sequence


class ReasoningSplitter:
    """Reasoning is a block that comes before any of the answer, with the white space after it."""

    def __init__(self, tags: Sequence[str], is_open: bool) -> None:
        """The first of `tags` opens a block, and any of the others closes it."""
        self._opener, *closers = tags
        self._closer = re.compile("|".join(map(re.escape, closers)))
        self._longest_closer = max(map(len, closers))
        self._opens_anywhere = "|" in self._opener  # a control token, which prose cannot mention
        self._is_open = self._has_reasoned = is_open
        self._has_answer = False  # since the last block
        self._tail = ""  # of the open block, in which its closer may have begun
        self.held = ""  # it may become the opener

    def split(self, text: str) -> tuple[str, str]:
        """The start of this piece that is reasoning, and the rest."""
        text, self.held, at = self.held + text, "", 0
        while True:
            if self._is_open:
                closer = self._closer.search(block := self._tail + text[at:])
                self._tail = "" if closer else block[-self._longest_closer :]
                if not closer:
                    return text, ""
                at = len(text) - len(block) + closer.end()
                self._is_open = self._has_answer = False
            words = text[at:].lstrip()
            if not words.startswith(self._opener) or (
                self._has_answer and not self._opens_anywhere
            ):
                break
            at = len(text) - len(words) + len(self._opener)
            self._is_open = self._has_reasoned = True
        if not self._has_answer:
            at = len(text) - len(words) if self._has_reasoned else 0
            if words and self._opener.startswith(words):
                text, self.held = text[:at], text[at:]
            elif words:
                self._has_answer = True
        return text[:at], text[at:]
