"""BERT's tokenizer cuts at every space, so a word has the same ids in any text."""

from itertools import chain

from tokenizers import Tokenizer, normalizers, pre_tokenizers

_MAX_WORDS = 2**16
_LONGEST_WORD = 24


def cuts_at_spaces(tokenizer: Tokenizer) -> bool:
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and not any(char.isspace() for token in added for char in token.content)
    )


class WordCache:
    """Looking a word up takes a small part of the time to tokenize it. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, tuple[int, ...]] = {}

    def encode(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens added."""
        if len(self._known) > _MAX_WORDS:
            self._known = {}  # a new one, since another thread may be reading the old
        known, split = self._known, [text.split(" ") for text in texts]
        new = list(set(chain.from_iterable(split)).difference(known))
        encodings = self._tokenizer.encode_batch_fast(new, add_special_tokens=False)
        found = {word: tuple(it.ids) for word, it in zip(new, encodings, strict=True)}
        long = {word: found.pop(word) for word in new if len(word) > _LONGEST_WORD}
        known.update(found)
        return [
            [id_ for word in words for id_ in (long[word] if word in long else known[word])]
            for words in split
        ]
