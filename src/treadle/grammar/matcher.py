"""One place in a grammar: llguidance's matcher, for text that holds the model's added tokens.

To llguidance a token such as `<think>` is not text, and only `<[id]>` matches it. Here fixed text
matches it too, unless it is a special token, which a reply would not show. That is spelled out.
"""

import re
from collections.abc import Mapping
from copy import copy
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from treadle.messages import Grammar

_TOKEN_MARK = b"\xff"  # in llguidance's forced bytes, this and `[id]` stand for a token


class Vocabulary:
    def __init__(
        self, tokenizer: LLTokenizer, added: Mapping[str, int], special: frozenset[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.ids = {
            text.encode(): token_id
            for text, token_id in added.items()
            if token_id < tokenizer.vocab_size and tokenizer.is_special_token(token_id)
        }
        self.texts = {token_id: text for text, token_id in self.ids.items()}
        self.hidden = special | set(tokenizer.eos_tokens)
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.finder = re.compile(b"(%s)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))

    def spell(self, text: bytes) -> list[int]:
        """In ordinary tokens."""
        return self.tokenizer.greedy_tokenize(text.decode())


class Matcher:
    def __init__(self, vocabulary: Vocabulary, grammar: Grammar) -> None:
        """Starts before the grammar's prefill."""
        self._vocabulary = vocabulary
        # A mask may take more work if the grammar is large: some 50 items per optional property.
        items = min(50_000 + 10 * len(grammar.source), 200_000)
        limits = LLParserLimits(max_items_in_row=items, step_max_items=items, verbose_errors=False)
        self._matcher = LLMatcher(vocabulary.tokenizer, grammar.source, log_level=0, limits=limits)
        self._quoted = {
            token_id: vocabulary.spell(vocabulary.texts[token_id])
            for token_id in grammar.quoted_token_ids
            if token_id in vocabulary.texts and token_id not in vocabulary.hidden
        }
        self._has_any_token = "<[^" in grammar.source

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    @property
    def is_finished(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> Self:
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def consume(self, token_id: int) -> None:
        text = self._vocabulary.texts.get(token_id)
        is_end = token_id in self._vocabulary.tokenizer.eos_tokens
        if text and not is_end and not self._matcher.validate_tokens([token_id]):
            self._matcher.consume_tokens(self._vocabulary.spell(text))
        else:
            self._matcher.consume_token(token_id)

    def consume_text(self, text: str) -> int:
        """Returns how many of its characters fit the grammar."""
        vocabulary, taken = self._vocabulary, b""
        for part in vocabulary.finder.split(text.encode()):
            if part in vocabulary.ids and self._matcher.try_consume_tokens([vocabulary.ids[part]]):
                taken += part
                continue
            tokens = vocabulary.spell(part)
            count = self._matcher.try_consume_tokens(tokens)
            if count < len(tokens):
                taken += vocabulary.tokenizer.decode_bytes(tokens[:count])
                break
            taken += part
        return len(taken.decode(errors="ignore"))

    def mask(self) -> bytes:
        if (forced := self._forced_token()) is not None:
            return (1 << forced).to_bytes(forced // 8 + 1, "little")
        mask = bytearray(self._matcher.compute_bitmask())
        for token_id, spelling in self._quoted.items():
            if self._matcher.validate_tokens(spelling) == len(spelling):
                mask[token_id // 8] |= 1 << token_id % 8
        if self._has_any_token and not self._matcher.is_accepting():
            for token_id in self._vocabulary.tokenizer.eos_tokens:  # "any but" includes them
                mask[token_id // 8] &= ~(1 << token_id % 8)
        return bytes(mask)

    def forced_text(self) -> bytes:
        """What must come next, up to the first token that is no text."""
        return self._matcher.compute_ff_bytes().partition(_TOKEN_MARK)[0]

    def _forced_token(self) -> int | None:
        """The next token of forced text that holds an added one, which llguidance would fail on."""
        vocabulary = self._vocabulary
        if self._matcher.is_stopped():
            return None
        before, *rest = vocabulary.finder.split(self._matcher.compute_ff_bytes(), maxsplit=1)
        if not rest:
            return None
        if before.startswith(_TOKEN_MARK):
            return int(before[2 : before.index(b"]")])
        if before:
            return vocabulary.tokenizer.tokenize_bytes(before.partition(_TOKEN_MARK)[0])[0]
        token_id = vocabulary.ids[rest[0]]
        return vocabulary.spell(rest[0])[0] if token_id in vocabulary.hidden else token_id
