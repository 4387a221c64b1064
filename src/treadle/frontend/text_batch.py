"""Texts to embed, classify or rank, and the token ids that the model gets for them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from treadle import limits
from treadle.chat.templates.markers import MarkerGuard
from treadle.errors import RequestError
from treadle.frontend.fields import field_error
from treadle.frontend.generation import Pacer
from treadle.frontend.inputs import GenerateInput
from treadle.messages import LogprobOptions, PoolingOptions, TokenizedRequest
from treadle.models.config import ModelConfig, RerankPrompt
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

    async def set_prompts(
        self, batch: TextBatch, requests: list[TokenizedRequest], bounded: bool
    ) -> None:
        """Each asks for its pooled row, or from a model that generates, for two logprobs."""
        openings = {it: await self._opening(batch, it) for it in set(batch.queries or ())}
        prefix = "" if batch.queries else batch.prefix
        options = PoolingOptions(
            second_type_start=batch.second_type_start, first_pooled=await self._unpooled(prefix)
        )
        total, pacer = 0, Pacer()
        for start, group in _groups(batch.texts):
            for index, ids in enumerate(await self._ids(group, prefix), start):
                if batch.queries:
                    ids, options = self._pair(batch, index, openings[batch.queries[index]], ids)
                else:
                    ids = self._single(batch, index, ids)
                self._check_tokens(batch, index, ids, options)
                request = requests[index]
                request.input_ids = ids
                if self._pooling:
                    request.pooling = options
                else:
                    request.logprobs = self._answers
                total += len(ids)
                if bounded and total > limits.MAX_CALL_TOKENS:
                    problem = f"comes to more than {limits.MAX_CALL_TOKENS} tokens"
                    raise field_error(batch.name, f"{problem}; split the request")
                await pacer.pause_if_due()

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

    def _single(self, batch: TextBatch, index: int, ids: list[int]) -> list[int]:
        longest, frame = self._limit(batch), self._tokenizer.frame
        if len(ids) <= longest:
            return ids
        self._check_cut(batch, index, len(ids), longest - len(frame.head + frame.tail))
        return frame.cut(ids, longest)

    def _pair(
        self, batch: TextBatch, index: int, query: list[int], document: list[int]
    ) -> tuple[list[int], PoolingOptions]:
        longest, frame = self._limit(batch), self._tokenizer.frame
        document = document if self._prompt else frame.inside(document)
        document = document[: batch.max_document_tokens]
        room = longest - (len(self._ending) if self._prompt else frame.pair_size)
        if (excess := len(query) + len(document) - room) > 0:
            if self._prompt:  # its query is a part of the prompt, and stays whole
                kept = len(query), room - len(query)
            else:
                kept = longest_first(len(query), len(document), room)
            self._check_cut(batch, index, longest + excess, kept[1] if self._prompt else room - 1)
            query, document = query[: kept[0]], document[: kept[1]]
        if self._prompt:
            return query + document + self._ending, PoolingOptions()
        ids, second_type_start = frame.pair(query, document)
        return ids, PoolingOptions(second_type_start=second_type_start)

    def _check_tokens(
        self, batch: TextBatch, index: int, ids: list[int], options: PoolingOptions
    ) -> None:
        if len(ids) <= options.first_pooled:
            raise field_error(batch.name_of(index), "has no token of its own")
        if self._has_unknown_tokens and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise field_error(batch.name_of(index), "holds a token that the model does not have")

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
        """Enough of it to fill the context. WordPiece can make one token of megabytes."""
        most = limits.MAX_TEXT_CHARS
        if len(start := self._tokenizer.start_with(text[: most + 1], self._far_too_long)) > most:
            raise RequestError(f"a text has more than {most} characters; shorten it")
        return start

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


def _groups(texts: list[Text]) -> Iterator[tuple[int, list[Text]]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _GROUP_CHARS or end == len(texts):
            yield start, texts[start:end]
            start, size = end, 0
