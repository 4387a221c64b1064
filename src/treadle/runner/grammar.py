"""Token masks for the requests whose output must follow a grammar."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle.config.tokenizer_file import read_tokenizer_file
from treadle.errors import ModelError, RequestError
from treadle.messages import TokenizedRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILING_THREADS = 4  # so that one slow grammar does not hold up the others


class Grammars:
    """Grammars compile on threads. `mask` and `accept` raise `RequestError` for one request."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._matchers: dict[str, Future[LLMatcher]] = {}
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._loading = Lock()
        self._tokenizer: LLTokenizer | None = None

    def add(self, request: TokenizedRequest) -> None:
        """Start compiling the request's grammar, if it has one."""
        if grammar := request.sampling.grammar:
            self._matchers[request.key] = self._threads.submit(self._compile, grammar.source)

    def is_ready(self, key: str) -> bool:
        return key not in self._matchers or self._matchers[key].done()

    def remove(self, key: str) -> None:
        if key in self._matchers:
            self._matchers.pop(key).cancel()

    def mask(self, key: str) -> NDArray[np.int32]:
        """Token `t` is allowed next if bit `t % 32` of word `t // 32` is set."""
        matcher = self._matcher(key)
        bits = matcher.compute_bitmask()
        _check(matcher)
        return np.frombuffer(bits, dtype=np.int32)[: (self._vocab_size + 31) // 32]

    def accept(self, key: str, token_id: int) -> bool:
        """Advance by a sampled token. Return whether the grammar allows nothing more."""
        matcher = self._matcher(key)
        matcher.consume_token(token_id)
        _check(matcher)
        return matcher.is_stopped()

    def _matcher(self, key: str) -> "LLMatcher":
        try:
            return self._matchers[key].result()
        except (ModelError, ValueError) as error:
            raise RequestError(f"grammars cannot use this model's tokenizer: {error}") from None

    def _compile(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(
                    read_tokenizer_file(self._folder).decode(),
                    n_vocab=self._vocab_size,
                    eos_token=list(self._eos_token_ids) or None,
                )
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, source, log_level=0, limits=limits)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0]
        raise RequestError(f"the grammar cannot be followed: {reason}")
