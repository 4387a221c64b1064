"""Speculation without a draft model: guess that the text goes on as it did before."""

_SIZES = (4, 2)  # of the indexed n-grams; the longer is the better witness
_LONGEST_MATCH = 24  # looking further back would not change a draft
_MAX_BACKOFF = 8


class NgramDrafter:
    """Drafts for one sequence. The longer the context has repeated itself, the longer the draft.

    Each draft that misses asks for one more matching token before the next is made, so text that
    does not copy soon drafts almost nothing, and text that starts to copy is noticed at once.
    """

    def __init__(self, token_ids: list[int]) -> None:
        self._tokens = token_ids  # the sequence's own list, which only grows
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> the latest position after it
        self._indexed = 0
        self._distance = 0  # how far back the last draft's source lay
        self._backoff = 0

    def draft(self, limit: int) -> list[int]:
        self._index_new_tokens()
        tokens, end = self._tokens, len(self._tokens)
        sources = [self._follower.get(tuple(tokens[-size:]), 0) for size in _SIZES]
        if self._distance:
            sources.insert(0, end - self._distance)  # a copy in progress wins a tie
        lengths = [self._match_length(source) for source in sources]
        matched = max(lengths)
        size = min(limit, matched - 1 - self._backoff)
        if size <= 0:
            return []
        source = sources[lengths.index(matched)]
        self._distance = end - source
        return [tokens[source + offset % self._distance] for offset in range(size)]

    def record(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._backoff = max(0, self._backoff - accepted)
        elif 2 * accepted < drafted:
            self._backoff = min(_MAX_BACKOFF, self._backoff + 1)

    def _index_new_tokens(self) -> None:
        end = len(self._tokens)
        for size in _SIZES:
            first = max(self._indexed, size)
            columns = [self._tokens[first - back : end - back] for back in range(size, 0, -1)]
            self._follower.update(zip(zip(*columns, strict=False), range(first, end), strict=False))
        self._indexed = end

    def _match_length(self, source: int) -> int:
        """How many tokens before `source` equal those at the end."""
        tokens, length, limit = self._tokens, 0, min(source, _LONGEST_MATCH)
        while length < limit and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
