"""The special tokens that a tokenizer puts around one text or a pair."""

from itertools import takewhile

from tokenizers import Encoding, Tokenizer


class Frame:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.head, self.tail = _added(tokenizer.encode("a"), 1)
        pair = tokenizer.encode("a", "a")
        self._pair_head, self._middle, self._pair_tail = _added(pair, 2)
        self.pair_size = len(self._pair_head + self._middle + self._pair_tail)
        # How many added tokens precede the first token of type 1, if there is one.
        typed = pair.type_ids.index(1) if 1 in pair.type_ids else None
        self._before_second = None if typed is None else sum(pair.special_tokens_mask[:typed])

    def inside(self, ids: list[int]) -> list[int]:
        start = len(self.head) if ids[: len(self.head)] == self.head else 0
        return ids[start : len(ids) - len(self._tail_of(ids))]

    def cut(self, ids: list[int], length: int) -> list[int]:
        """Shorten a text's ids to `length`, at the end of what is inside."""
        tail = self._tail_of(ids)
        return ids[: length - len(tail)] + tail

    def pair(self, first: list[int], second: list[int]) -> tuple[list[int], int]:
        """The ids, and where those of type 1 begin, or 0."""
        ids = self._pair_head + first + self._middle + second + self._pair_tail
        return ids, 0 if self._before_second is None else len(first) + self._before_second

    def _tail_of(self, ids: list[int]) -> list[int]:
        """Ids from a client or a plug-in need not have it."""
        return self.tail if ids[len(ids) - len(self.tail) :] == self.tail else []


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that a pair's texts keep, as the tokenizers library cuts them."""
    if first > second:
        return longest_first(second, first, room)[::-1]
    kept = min(first, room // 2)
    return kept, min(second, room - kept)


def _added(sample: Encoding, texts: int) -> list[list[int]]:
    """The added tokens before, between and after a sample's texts, which are equally long."""
    mask, runs, start = sample.special_tokens_mask, [], 0
    for _ in range(texts + 1):
        end = start + len(list(takewhile(bool, mask[start:])))
        runs.append(sample.ids[start:end])
        start = end + mask.count(0) // texts
    return runs
