"""Finding stop strings in text that arrives piece by piece."""

from bisect import bisect_right
from typing import NamedTuple

from treadle.messages import TextOptions
from treadle.text.reasoning import ReasoningSplitter
from treadle.text.stop_patterns import PatternBudget, StopPatterns

_LOOK_BEHIND_CHARS = 256


class _Match(NamedTuple):
    begin: int
    end: int
    stop: str


class _StopStrings:
    """Sorted from both ends, so that a character costs two bisections however many there are."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(set(stops))
        self._longest = max(map(len, stops), default=0)
        # Reversed. None begins with another, so only a text's neighbour in the order can begin it.
        self._endings: list[str] = []
        for ending in sorted(stop[::-1] for stop in self._stops):
            if not (self._endings and ending.startswith(self._endings[-1])):
                self._endings.append(ending)

    def first_end(self, text: str, after: int) -> int | None:
        """The first place past `after` at which a stop ends."""
        backwards = text[::-1]
        for end in range(after + 1, len(text) + 1):
            tail = backwards[-end:]
            if (at := bisect_right(self._endings, tail)) and tail.startswith(self._endings[at - 1]):
                return end
        return None

    def first_match(self, text: str, after: int) -> _Match | None:
        """Of the stops that end past `after`, the one that begins first."""
        if self.first_end(text, after) is None:
            return None
        return min(  # this ends the reply, so it may take its time
            _Match(begin, begin + len(stop), stop)
            for stop in self._stops
            if (begin := text.find(stop, max(0, after + 1 - len(stop)))) >= 0
        )

    def start_of_partial(self, text: str, start: int) -> int:
        """Where the longest tail begins that may become a stop. What it passes is not held."""
        for begin in range(max(start, len(text) - self._longest + 1), len(text)):
            tail = text[begin:]
            at = bisect_right(self._stops, tail)
            if at < len(self._stops) and self._stops[at].startswith(tail):
                return begin
        return len(text)


class Stops:
    """What the replies with the same options share."""

    def __init__(self, options: TextOptions, budget: PatternBudget) -> None:
        self.options = options
        self.strings = _StopStrings(options.stop)
        self.patterns = StopPatterns(options.stop_regex, budget) if options.stop_regex else None


class StopScanner:
    """Passes one reply's text on as soon as it cannot be the start of a stop."""

    def __init__(self, stops: Stops) -> None:
        options = stops.options
        self._strings, self._patterns = stops.strings, stops.patterns
        self._keeps_stop = options.no_stop_trim
        tags = options.reasoning_tags
        self._splitter = ReasoningSplitter(tags, options.starts_in_reasoning) if tags else None
        self._passed = ""  # the end of it, for patterns that look behind
        self._held = ""

    def feed(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text to pass on, and the stop that ends it, if any.

        Raises `RequestError` if the patterns take too long.
        """
        reasoning, answer = self._splitter.split(text) if self._splitter else ("", text)
        if reasoning:
            reasoning, self._held, self._passed = self._held + reasoning, "", ""
        answer, stop = self._scan(answer, may_stop)
        return reasoning + answer, stop

    def finish(self, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Like `feed`, for all that is held when the reply ends."""
        text, stop = self._scan(self._splitter.held if self._splitter else "", may_stop)
        return text + self._held, stop

    def _scan(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        if not text:
            return "", None
        passed, seen, text = self._passed, len(self._held), self._held + text
        found = self._patterns.first_match(passed, text) if self._patterns else None
        if may_stop:
            matches = (found, self._strings.first_match(text, seen))
            if match := min(filter(None, matches), default=None):
                begin, end, stop = match
                self._held = ""
                return text[: end if self._keeps_stop else begin], stop
        # A stop that comes too early is plain text.
        start = 0 if may_stop else found[1] if found else self._strings.first_end(text, seen) or 0
        cut = self._strings.start_of_partial(text, start)
        if self._patterns:
            cut = min(cut, self._patterns.start_of_partial(passed, text, start))
            self._passed = (passed + text[:cut])[-_LOOK_BEHIND_CHARS:]
        self._held = text[cut:]
        return text[:cut], None
