"""`stop_regex`, within a share of the processor."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from treadle.errors import RequestError

if TYPE_CHECKING:
    import regex

_MAX_REPEATS = 10_000
_MAX_UNROLLED_CHARS = 2**18
# Processor time that one call's patterns may take from everybody: in hand, and what is added.
_SECONDS = 0.2
_SECONDS_PER_SECOND = 0.2
_SECONDS_PER_TOKEN = 0.0002


@lru_cache(maxsize=32)
def compile_stop_regex(pattern: str) -> "regex.Pattern[str]":
    """Raises `ValueError`. Unlike `re`, this library has partial matches and time limits."""
    import regex

    if re.search(r"\(\?([\w-]*x[\w-]*[:)]|[R&+\d]|-\d|P[>&])|\\g<", pattern):
        raise ValueError("verbose and recursive patterns are not supported")
    # Compiling unrolls each minimum count, nested ones within each other.
    repeats = math.prod(int(n) or 1 for n in re.findall(r"\{(\d+)", pattern))
    if repeats > _MAX_REPEATS or repeats * len(pattern) > _MAX_UNROLLED_CHARS:
        raise ValueError("its repeat counts are too large")
    try:
        compiled = regex.compile(pattern, cache_pattern=False)
        if compiled.match("", timeout=_SECONDS):
            raise ValueError("it matches the empty string")
    except (regex.error, RecursionError, KeyError, TimeoutError) as error:
        raise ValueError(str(error)) from None
    return compiled


class PatternBudget:
    """The time left to the patterns of one call, however many replies it has."""

    def __init__(self) -> None:
        self._left = _SECONDS
        self._refilled_at = time.monotonic()

    def refill(self) -> None:
        """Call it once for each token."""
        now = time.monotonic()
        earned = _SECONDS_PER_TOKEN + _SECONDS_PER_SECOND * (now - self._refilled_at)
        self._left, self._refilled_at = min(_SECONDS, self._left + earned), now

    @contextmanager
    def spend(self) -> Iterator[float]:
        """Yields the seconds left. Once they run out, every reply of the call fails."""
        began = time.thread_time()
        try:
            if self._left <= 0:
                raise TimeoutError
            yield self._left
        except TimeoutError:
            self._left = -math.inf
            raise RequestError("stop_regex takes too long to match", param="stop_regex") from None
        self._left -= time.thread_time() - began


class StopPatterns:
    """Places are in `text`. `before` is what precedes it, for patterns that look behind."""

    def __init__(self, sources: list[str], budget: PatternBudget) -> None:
        self._sources = sources
        self._budget = budget

    def first_match(self, before: str, text: str) -> tuple[int, int, str] | None:
        self._budget.refill()
        start = len(before)
        found = self._search(before + text, start, partial=False)
        return min(
            ((m.start() - start, m.end() - start, m.re.pattern) for m in found), default=None
        )

    def start_of_partial(self, before: str, text: str, start: int) -> int:
        found = self._search(before + text, len(before) + start, partial=True)
        return min((m.start() - len(before) for m in found if m.partial), default=len(text))

    def _search(self, text: str, start: int, *, partial: bool) -> Iterator["regex.Match[str]"]:
        for source in self._sources:
            with self._budget.spend() as seconds:  # on compiling too, if the cache has lost it
                pattern = compile_stop_regex(source)
                found = pattern.search(text, start, partial=partial, timeout=seconds)
            if found:
                yield found
