"""Walking a grammar past the last token, along a draft, to get each position's mask."""

import time
from collections.abc import Callable, Iterator

from treadle.grammar.matcher import Matcher, Vocabulary
from treadle.grammar.protocol import Source, State, Step

# What a model usually writes next in JSON, where the grammar would allow other spacing too.
_USUAL = {b",": b' "', b"{": b'"', b'":': b' "'}


class Lookahead:
    """One request's. It learns what punctuation follows which, since that shows the indentation."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._followers: dict[int, int] = {}
        self._last: int | None = None

    def note(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if self._last is not None and self._is_glue(self._last):
                self._followers[self._last] = token_id if self._is_glue(token_id) else -1
            self._last = token_id

    def walk(
        self,
        start: Matcher,
        mask: bytes,
        given: list[int],
        limit: int,
        deadline: float,
        state_of: Callable[[Matcher], State],
    ) -> Iterator[Step]:
        """It stops before a token that ends the grammar, which the model will draw by itself."""
        matcher, last = start, self._last
        for index in range(limit):
            guesses = self._guesses(matcher, given[index : index + 1], last)
            allowed = (it for it in guesses if _allows(mask, it[0]))
            if time.monotonic() > deadline or not (found := next(allowed, None)):
                return
            last, source = found
            given = given if given[index : index + 1] == [last] else []
            matcher = matcher if index else start.copy()
            matcher.consume(last)
            if matcher.is_finished or (state := state_of(matcher)).error:
                return
            yield Step(
                last, "given" if given and source != "forced" else source, mask := state.mask
            )

    def _guesses(
        self, matcher: Matcher, given: list[int], last: int | None
    ) -> Iterator[tuple[int, Source]]:
        tokenizer = self._vocabulary.tokenizer
        if forced := matcher.forced_text():
            # A key's closing quote is one token with its colon.
            first, *rest = tokenizer.tokenize_bytes(forced + b":" * forced.endswith(b'"'))
            if rest or not given:
                yield first, "forced" if rest else "usual"
        yield from ((token_id, "given") for token_id in given)
        if last in self._followers:
            yield self._followers[last], "usual"
        elif last is not None:
            text = tokenizer.decode_bytes([last])
            usual = (after for end, after in _USUAL.items() if text.endswith(end))
            yield from ((tokenizer.tokenize_bytes(after)[0], "usual") for after in usual)

    def _is_glue(self, token_id: int) -> bool:
        return not self._vocabulary.tokenizer.decode_bytes([token_id]).strip(b' \t\r\n",:{}[]')


def _allows(mask: bytes, token_id: int) -> bool:
    return 0 <= token_id < 8 * len(mask) and bool(mask[token_id // 8] >> token_id % 8 & 1)
