"""A model's tokenizer, without transformers."""

import os
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from treadle.checkpoint.json_file import read_json
from treadle.checkpoint.tokenizer_file import named_tokens, read_tokenizer_file
from treadle.errors import ModelError
from treadle.text.encoding import encode
from treadle.text.frame import Frame
from treadle.text.unicode import well_formed
from treadle.text.vocabulary import Vocabulary
from treadle.text.word_cache import WordCache, cuts_at_spaces

_PIECE_CHARS = 2**16


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, folder: Path, *, lowers_case: bool = False) -> None:
        # Its thread pool would take cores from the kernels.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.folder = folder
        self.config = read_json(folder / "tokenizer_config.json", optional=True)
        content = read_tokenizer_file(folder)
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # tokenizers raises no narrower class
            raise ModelError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        stored = self.backend.normalizer
        if lowers_case and not getattr(stored, "lowercase", False):
            steps = [normalizers.Lowercase(), *([] if stored is None else [stored])]
            self.backend.normalizer = normalizers.Sequence(steps)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and the like, by those names."""
        return named_tokens(self.folder)

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokens that are found in text whole, special or not."""
        added = self.backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items()}

    @cached_property
    def frame(self) -> Frame:
        return Frame(self.backend)

    @cached_property
    def _words(self) -> WordCache | None:
        return WordCache(self.backend) if cuts_at_spaces(self.backend) else None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.folder)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Marker text becomes its token. A text that starts with BOS gets no second one."""
        bos = self.special_tokens.get("bos_token")
        add = add_special_tokens and not (bos and text.startswith(bos))
        return encode(self.backend, well_formed(text), add_special_tokens=add)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Well-formed texts of a bounded length, each with the special tokens around it."""
        if self._words:
            rows = self._words.encode(texts)
        else:
            rows = [
                it.ids for it in self.backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        head, tail = self.frame.head, self.frame.tail
        return [head + ids + tail for ids in rows]

    def start_with(self, text: str, num_tokens: int) -> str:
        """The text, or of a huge one a start that has more than that many tokens."""
        return text if len(text) <= _PIECE_CHARS else text[: self._end_past(text, num_tokens)]

    def is_far_longer_than(self, text: str, num_tokens: int) -> bool:
        """Whether it has well over that many tokens, at a cost that `num_tokens` bounds."""
        is_long = len(text) > max(_PIECE_CHARS, 6 * num_tokens)
        return is_long and self._end_past(text, 2 * num_tokens) is not None

    def _end_past(self, text: str, num_tokens: int) -> int | None:
        counted = 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = text[start : start + _PIECE_CHARS]
            counted += len(self.encode(piece, add_special_tokens=False))
            if counted > num_tokens + 64:  # a cut can add a few tokens
                return start + _PIECE_CHARS
        return None

    def without_middle(self, text: str, num_tokens: int) -> str:
        """Drop what lies between its start and an end that has well over that many tokens."""
        kept = _PIECE_CHARS
        while (kept := 2 * kept) < len(text) - _PIECE_CHARS:
            if self.is_far_longer_than(text[-kept:], num_tokens):
                return text[:_PIECE_CHARS] + text[-kept:]
        return text

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = True) -> str:
        [text] = self.backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be a part of a character."""
        return self._vocabulary.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")
