"""Token masks for the requests whose output must follow a grammar."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import msgspec

from treadle.config.tokenizer_file import AddedToken, named_tokens, read_tokenizer_file
from treadle.errors import ModelError, RequestError
from treadle.messages import TokenizedRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILING_THREADS = 4  # so that one slow grammar does not hold up the others


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[AddedToken] = []


class Grammars:
    """Grammars compile on threads. `mask` and `accept` raise `RequestError` for one request.

    Open requests with one grammar share its compiled form, which each copies at its first token.
    """

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._sources: dict[str, str] = {}  # these two by request
        self._matchers: dict[str, LLMatcher] = {}
        self._compiled: dict[str, Future[LLMatcher]] = {}  # these two by source
        self._users: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._loading = Lock()
        self._tokenizer: LLTokenizer | None = None

    def add(self, request: TokenizedRequest) -> None:
        """Start compiling the grammar of a request that has one."""
        assert request.sampling.grammar
        source = self._sources[request.key] = request.sampling.grammar.source
        self._users[source] += 1
        if source not in self._compiled:
            self._compiled[source] = self._threads.submit(self._compile, source)

    def is_ready(self, key: str) -> bool:
        return self._compiled[self._sources[key]].done()

    def remove(self, key: str) -> None:
        self._matchers.pop(key, None)
        if (source := self._sources.pop(key, None)) is None:
            return
        self._users[source] -= 1
        if not self._users[source]:
            del self._users[source]
            self._compiled.pop(source).cancel()

    def mask(self, key: str) -> bytes:
        """Token `t` is allowed next if bit `t % 8` of byte `t // 8` is set. Whole 32-bit words."""
        matcher, size = self._matcher(key), 4 * -(-self._vocab_size // 32)
        bits = matcher.compute_bitmask()
        _check(matcher)
        return bits[:size].ljust(size, b"\0")  # a tokenizer may be larger or smaller than its model

    def accept(self, key: str, token_id: int) -> bool:
        """Advance by a sampled token. Return whether the grammar allows nothing more."""
        matcher = self._matcher(key)
        matcher.consume_token(token_id)
        _check(matcher)
        return matcher.is_stopped()

    def _matcher(self, key: str) -> "LLMatcher":
        if key not in self._matchers:
            try:
                self._matchers[key] = self._compiled[self._sources[key]].result().deep_copy()
            except (ModelError, ValueError) as error:
                raise RequestError(f"grammars cannot use this model's tokenizer: {error}") from None
        return self._matchers[key]

    def _compile(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        with self._loading:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, source, log_level=0, limits=limits)

    def _load_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        # Some chat models name the end of a turn in their tokenizer's files only.
        content, named = read_tokenizer_file(self._folder), named_tokens(self._folder)
        added = msgspec.json.decode(content, type=_TokenizerFile).added_tokens
        own = [token.id for token in added if token.content == named.get("eos_token")]
        ends = [i for i in dict.fromkeys((*self._eos_token_ids, *own)) if 0 <= i < self._vocab_size]
        return LLTokenizer(content.decode(), eos_token=ends or None)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0]
        raise RequestError(f"the grammar cannot be followed: {reason}")
