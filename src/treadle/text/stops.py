"""Finding stop strings in text that arrives piece by piece."""

import math
import re
import time
from functools import lru_cache
from typing import TYPE_CHECKING

from treadle.errors import RequestError
from treadle.messages import TextOptions
from treadle.text.partial_match import start_of_partial

if TYPE_CHECKING:
    import regex

_LOOK_BEHIND_CHARS = 256
_MAX_REPEATS = 10_000
# Processor time that one request's patterns may take from everybody: in hand, and more per token.
_REGEX_SECONDS = 0.2
_REGEX_SECONDS_PER_TOKEN = 0.002


@lru_cache(maxsize=32)
def compile_stop_regex(pattern: str) -> "regex.Pattern[str]":
    """Raises `ValueError`. Unlike `re`, this library has partial matches and time limits."""
    import regex

    if re.search(r"\(\?([\w-]*x[\w-]*[:)]|[R&+\d]|-\d|P[>&])|\\g<", pattern):
        raise ValueError("verbose and recursive patterns are not supported")
    # Compiling unrolls each minimum count, nested ones within each other.
    if math.prod(int(n) or 1 for n in re.findall(r"\{(\d+)", pattern)) > _MAX_REPEATS:
        raise ValueError("its repeat counts are too large")
    try:
        compiled = regex.compile(pattern, cache_pattern=False)
        if compiled.match("", timeout=_REGEX_SECONDS):
            raise ValueError("it matches the empty string")
    except (regex.error, RecursionError, KeyError, TimeoutError) as error:
        raise ValueError(str(error)) from None
    return compiled


class StopScanner:
    """Passes text on as soon as it cannot be the start of a stop."""

    def __init__(self, options: TextOptions) -> None:
        self._stops = options.stop
        self._patterns = [compile_stop_regex(pattern) for pattern in options.stop_regex]
        self._keeps_stop = options.no_stop_trim
        self._passed = ""  # the end of it, for patterns that look behind
        self._seconds_left = _REGEX_SECONDS
        self.held = ""

    def feed(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text to pass on, and the stop that ends it, if any.

        Raises `RequestError` if a pattern backtracks for too long.
        """
        self._seconds_left = min(_REGEX_SECONDS, self._seconds_left + _REGEX_SECONDS_PER_TOKEN)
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
            if found := self._search(pattern, window, start, partial=False):
                matches.append((found.start(), found.end(), pattern.pattern))
        return min(matches, default=None)

    def _first_partial_match(self, window: str, start: int) -> int:
        cut = start_of_partial(window, start, self._stops)
        for pattern in self._patterns:
            found = self._search(pattern, window, start, partial=True)
            if found and found.partial:
                cut = min(cut, found.start())
        return cut

    def _search(
        self, pattern: "regex.Pattern[str]", window: str, start: int, *, partial: bool
    ) -> "regex.Match[str] | None":
        began, timeout = time.thread_time(), max(1e-6, self._seconds_left)
        try:
            found = pattern.search(window, start, partial=partial, timeout=timeout)
        except TimeoutError:
            raise RequestError("stop_regex takes too long to match", param="stop_regex") from None
        self._seconds_left -= time.thread_time() - began
        return found
