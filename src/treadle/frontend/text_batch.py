"""Texts to embed, classify or rank, and the token ids that the model gets for them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from treadle import limits
from treadle.chat.templates.markers import MarkerGuard
from treadle.errors import RequestError
from treadle.frontend.fields import field_error
from treadle.frontend.inputs import GenerateInput
from treadle.messages import LogprobOptions, PoolingOptions, TokenizedRequest
from treadle.models.config import ModelConfig
from treadle.models.rerank_prompts import RerankPrompt
from treadle.text.frame import longest_first
from treadle.text.tokenizer import Tokenizer

INLINE_CHARS = 2048  # up to here, tokenizing takes about a millisecond and needs no thread
_GROUP_CHARS = 2**15  # for one trip to a thread, which holds the GIL for a part of its work

Text = str | list[int]
TokenizeHook = Callable[[str], Awaitable[list[int]]]


@dataclass(kw_only=True)
class TextBatch:
    """What every API that embeds, classifies or ranks translates to. Its values are checked."""

    texts: list[Text]
    name: str  # their field, in errors
    is_list: bool = True
    shared: GenerateInput  # with no prompt
    rids: list[str]
    queries: list[str] | None = None  # the one that each text is ranked for
    instruction: str = ""
    prefix: str = ""  # of each text, or of its query
    truncates: bool = False
    max_tokens: int | None = None  # to truncate to, if that is not the context length
    max_document_tokens: int | None = None
    second_type_start: int = 0  # in ids that a client has paired

    def name_of(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.is_list else self.name


class BatchEncoder:
    """One per worker."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: ModelConfig,
        context_length: int,
        prompt: RerankPrompt | None,
        *,
        hook: TokenizeHook | None,
        parses_markers: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._pooling = config.pooling
        self._vocab_size = config.vocab_size
        self._longest = context_length if config.pooling else context_length - 1  # for the answer
        self._prompt = prompt
        self._hook = None if prompt else hook  # as a chat's, such a prompt does not pass it
        self._parses_markers = parses_markers

    async def encode(
        self, batch: TextBatch, bounded: bool
    ) -> AsyncGenerator[tuple[list[int], PoolingOptions], None]:
        """Each text's ids, in order. If `bounded`, they stop at the limit of a call."""
        longest = self._limit(batch)
        openings = {it: await self._opening(batch, it) for it in set(batch.queries or ())}
        prefix = "" if batch.queries else batch.prefix
        options = PoolingOptions(
            second_type_start=batch.second_type_start, first_pooled=await self._unpooled(prefix)
        )
        index = total = 0
        for group in _groups(batch.texts):
            for ids in await self._ids(group, prefix):
                if batch.queries:
                    opening = openings[batch.queries[index]]
                    ids, options = self._pair(batch, index, opening, ids, longest)
                elif len(ids) > longest:
                    frame = self._tokenizer.frame
                    self._check_cut(batch, index, len(ids), longest - len(frame.head + frame.tail))
                    ids = frame.cut(ids, longest)
                if len(ids) <= options.first_pooled:
                    raise field_error(batch.name_of(index), "has no token of its own")
                if self._has_unknown_tokens and not 0 <= min(ids) <= max(ids) < self._vocab_size:
                    problem = "holds a token that the model does not have"
                    raise field_error(batch.name_of(index), problem)
                index, total = index + 1, total + len(ids)
                if bounded and total > limits.MAX_CALL_TOKENS:
                    most = limits.MAX_CALL_TOKENS
                    problem = f"comes to more than {most} tokens; split the request"
                    raise field_error(batch.name, problem)
                yield ids, options

    def ask(self, request: TokenizedRequest, options: PoolingOptions) -> None:
        """Have it give its pooled row, or from a model that generates, its answers' logprobs."""
        if self._pooling:
            request.pooling = options
        else:
            request.logprobs = self._answers

    @cached_property
    def _answers(self) -> LogprobOptions:
        assert self._prompt
        return LogprobOptions(token_ids=[self._guard.encode(it)[0] for it in self._prompt.answers])

    @cached_property
    def _ending(self) -> list[int]:
        assert self._prompt
        return self._guard.encode(self._prompt.ending)

    @cached_property
    def _guard(self) -> MarkerGuard:
        return MarkerGuard(self._tokenizer.backend)

    @cached_property
    def _has_unknown_tokens(self) -> bool:
        """A tokenizer can have tokens that its model lacks."""
        return bool(self._hook) or self._tokenizer.backend.get_vocab_size() > self._vocab_size

    async def _unpooled(self, prefix: str) -> int:
        if not prefix or not self._pooling or self._pooling.includes_prompt:
            return 0
        [ids] = await self._ids([prefix])
        return len(ids) - bool(self._tokenizer.frame.tail)

    async def _opening(self, batch: TextBatch, query: str) -> list[int]:
        if not (prompt := self._prompt):
            [ids] = await self._ids([query], batch.prefix)
            return self._tokenizer.frame.inside(ids)
        parts = {"instruction": batch.instruction or batch.prefix or prompt.instruction}
        parts["query"] = query

        def encode() -> list[int]:
            quoted = {key: self._quoted(self._start_of(text)) for key, text in parts.items()}
            return self._guard.encode(prompt.opening.format_map(quoted))

        is_short = sum(map(len, parts.values())) <= INLINE_CHARS
        return encode() if is_short else await asyncio.to_thread(encode)

    def _pair(
        self, batch: TextBatch, index: int, query: list[int], document: list[int], longest: int
    ) -> tuple[list[int], PoolingOptions]:
        frame = self._tokenizer.frame
        document = document if self._prompt else frame.inside(document)
        document = document[: batch.max_document_tokens]
        room = longest - (len(self._ending) if self._prompt else frame.pair_size)
        if (excess := len(query) + len(document) - room) > 0:
            if self._prompt:  # its query is a part of the prompt, and stays whole
                kept = len(query), room - len(query)
            else:
                kept = longest_first(len(query), len(document), room)
            self._check_cut(batch, index, longest + excess, kept[1] if document else room)
            query, document = query[: kept[0]], document[: kept[1]]
        if self._prompt:
            return query + document + self._ending, PoolingOptions()
        ids, second_type_start = frame.pair(query, document)
        return ids, PoolingOptions(second_type_start=second_type_start)

    def _check_cut(self, batch: TextBatch, index: int, length: int, kept: int) -> None:
        """Raise unless truncation was asked for, and leaves some of the text."""
        if batch.truncates and kept > 0:
            return
        # Of a huge text, only a start that has more than this was tokenized.
        shown = length if length <= self._far_too_long else f"more than {self._far_too_long}"
        if batch.truncates:
            limit = f"a cut to {self._limit(batch)} leaves none of it"
        else:
            limit = (
                f"this model's maximum context length is {self._longest} tokens; "
                "shorten it, or ask to truncate"
            )
        counted = f"{'with the query ' * bool(batch.queries)}it has {shown} tokens"
        message = f"{batch.name_of(index)} is too long: {counted}, and {limit}"
        raise RequestError(message, param=batch.name, code="context_length_exceeded")

    def _limit(self, batch: TextBatch) -> int:
        return min(batch.max_tokens or self._longest, self._longest)

    @property
    def _far_too_long(self) -> int:
        return max(2 * self._longest, 2**14)

    def _start_of(self, text: str) -> str:
        return self._tokenizer.start_with(text, self._far_too_long)

    def _quoted(self, text: str) -> str:
        return text if self._parses_markers else str(self._guard.hide(text))

    async def _ids(self, group: list[Text], prefix: str = "") -> list[list[int]]:
        texts = [prefix + text for text in group if isinstance(text, str)]
        is_short = sum(map(len, texts)) <= INLINE_CHARS
        if self._hook:
            if not is_short:
                texts = await asyncio.to_thread(list, map(self._start_of, texts))
            found = [await self._hook(text) for text in texts]
        else:
            found = (
                self._encode(texts) if is_short else await asyncio.to_thread(self._encode, texts)
            )
        encoded = iter(found)
        return [next(encoded) if isinstance(text, str) else text for text in group]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        texts = list(map(self._start_of, texts))
        if not (prompt := self._prompt):
            return self._tokenizer.encode_texts(texts)
        return [
            self._guard.encode(prompt.document.format(document=self._quoted(it))) for it in texts
        ]


def _groups(texts: list[Text]) -> Iterator[list[Text]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _GROUP_CHARS or end == len(texts):
            yield texts[start:end]
            start, size = end, 0
