"""Text to token ids. A long text goes to the tokenizers library in pieces.

Whole, the 4 million characters that `/tokenize` allows take it 0.6 GiB in English and 1.8 GiB in
Japanese, against 50 and 250 MiB in pieces.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from tokenizers import Encoding, Tokenizer

_PIECE_CHARS = 2**17
_CONTEXT_CHARS = 256
_WORD_END = re.compile(r"[^\W\d_](?=[\W\d_])")


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """It releases the GIL."""
    if len(text) <= 2 * _PIECE_CHARS:
        return list(_encode(tokenizer, text, add_special_tokens).ids)
    ids: list[int] = []
    for start, end in pairwise((0, *_cuts(tokenizer, text), len(text))):
        # With what precedes it, a piece gets no space put in front as the start of a text does.
        before = text[max(0, start - _CONTEXT_CHARS) : start]
        ids += _encode(tokenizer, before + text[start:end]).ids[len(_encode(tokenizer, before)) :]
    if not add_special_tokens:
        return ids
    sample = _encode(tokenizer, "a", add_special_tokens=True)
    is_added = sample.special_tokens_mask
    first, last = is_added.index(0), len(sample) - is_added[::-1].index(0)
    return [*sample.ids[:first], *ids, *sample.ids[last:]]


def _cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Ends of words where the text that follows leaves the tokens before them as they are."""
    for start in range(_PIECE_CHARS, len(text), _PIECE_CHARS):
        for near in range(start, start + _PIECE_CHARS, 8 * _CONTEXT_CHARS):
            if word := _WORD_END.search(text, near, near + _CONTEXT_CHARS):
                around = text[word.end() - _CONTEXT_CHARS : word.end() + _CONTEXT_CHARS]
                before = _encode(tokenizer, around[:_CONTEXT_CHARS]).ids
                if _encode(tokenizer, around).ids[: len(before)] == before:
                    yield word.end()
                    break


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> Encoding:
    # Only the batch call releases the GIL.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return encoding
