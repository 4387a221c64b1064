"""Finding stop strings in text that arrives piece by piece."""

import math
import re
from typing import TYPE_CHECKING

from treadle.messages import TextOptions

if TYPE_CHECKING:
    import regex

_LOOK_BEHIND_CHARS = 256
_MAX_REPEATS = 100_000
_REGEX_SECONDS = 0.05


def compile_stop_regex(pattern: str) -> "regex.Pattern[str]":
    """Raises `ValueError`. Unlike `re`, this library has partial matches and time limits."""
    import regex

    # Compiling unrolls each minimum count, nested ones within each other.
    if math.prod(int(n) or 1 for n in re.findall(r"\{\s*(\d+)", pattern)) > _MAX_REPEATS:
        raise ValueError("its repeat counts are too large")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, KeyError) as error:
        raise ValueError(str(error)) from None
    if compiled.match(""):
        raise ValueError("it matches the empty string")
    return compiled


class StopScanner:
    """Passes text on as soon as it cannot be the start of a stop."""

    def __init__(self, options: TextOptions) -> None:
        self._stops = options.stop
        self._patterns = [compile_stop_regex(pattern) for pattern in options.stop_regex]
        self._keeps_stop = options.no_stop_trim
        self._passed = ""  # the end of it, for patterns that look behind
        self.held = ""

    def feed(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text to pass on, and the stop that ends it, if any.

        Raises `TimeoutError` if a pattern backtracks for too long.
        """
        start = len(self._passed)
        window = self._passed + self.held + text
        match = self._first_match(window, start)
        if match and may_stop:
            begin, end, stop = match
            self.held = ""
            return window[start : end if self._keeps_stop else begin], stop
        cut = self._first_partial_match(window, match[1] if match else start)
        self.held = window[cut:]
        if self._patterns:
            self._passed = window[:cut][-_LOOK_BEHIND_CHARS:]
        return window[start:cut], None

    def _first_match(self, window: str, start: int) -> tuple[int, int, str] | None:
        matches = [
            (begin, begin + len(stop), stop)
            for stop in self._stops
            if (begin := window.find(stop, start)) >= 0
        ]
        for pattern in self._patterns:
            if found := pattern.search(window, start, timeout=_REGEX_SECONDS):
                matches.append((found.start(), found.end(), pattern.pattern))
        return min(matches, default=None)

    def _first_partial_match(self, window: str, start: int) -> int:
        cut = len(window)
        for stop in self._stops:
            begin = window.find(stop[0], max(start, len(window) - len(stop) + 1), cut)
            while begin >= 0 and not stop.startswith(window[begin:]):
                begin = window.find(stop[0], begin + 1, cut)
            if begin >= 0:
                cut = begin
        for pattern in self._patterns:
            found = pattern.search(window, start, partial=True, timeout=_REGEX_SECONDS)
            if found and found.partial:
                cut = min(cut, found.start())
        return cut
