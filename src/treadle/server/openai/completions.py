"""`/v1/completions`: prompts as text or token ids, with no template."""

import codecs
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import Request, Response
from msgspec import Meta

from treadle import limits
from treadle.frontend.fields import must_be
from treadle.frontend.generation import Generation, Sequence
from treadle.frontend.inputs import GenerateInput, Name, TopLogprobs
from treadle.frontend.openai_request import CompletionSettings
from treadle.frontend.shapes import Deferred, Refused, TokenId
from treadle.messages import Output, TokenLogprob
from treadle.server import http, streams
from treadle.server.openai import common
from treadle.server.openai.common import Json
from treadle.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16

_Batch = Annotated[
    list[str | list[TokenId]],
    Meta(
        max_length=limits.MAX_SEQUENCES,
        title="prompts",
        description="a list of strings or of lists of token ids",
    ),
]
_ANY_PROMPT = Meta(description="a string, a list of token ids, or a list of either")
_NO_SUFFIX = Refused("is not supported: write the model's own markers into the prompt")


class CompletionRequest(CompletionSettings):
    PROMPT_NAME = "prompt"

    prompt: Annotated[str | _Batch | list[TokenId], _ANY_PROMPT]
    rid: Deferred[Name | list[Name]] = ""  # one for all prompts, or one for each
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Annotated[int, Meta(ge=1)] = 1
    suffix: Annotated[Any, _NO_SUFFIX] = None

    def to_inputs(self, reply_id: str, trace_headers: dict[str, str]) -> list[GenerateInput]:
        if self.best_of not in (1, self.n):
            problem = "is not supported: ask for n replies with logprobs, and choose"
            raise self.field_error("best_of", problem)
        settings = self.to_input()
        settings.sampling_params.setdefault("max_new_tokens", DEFAULT_MAX_TOKENS)
        settings.return_logprob = self.logprobs is not None
        settings.top_logprobs_num = self.logprobs or 0
        settings.logprob_start_len = 0 if self.echo else -1
        settings.trace_headers = trace_headers
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or not isinstance(prompts[0], str | list):
            prompts = [prompts]
        rid = self.rid
        rids = rid if isinstance(rid, list) else [rid or reply_id] * len(prompts)
        if len(rids) != len(prompts):
            raise must_be("rid", "a string, or a list with one for each prompt", rid)
        return [
            replace(settings, rid=name, **{"text" if isinstance(it, str) else "input_ids": it})
            for it, name in zip(prompts, rids, strict=True)
        ]


@http.with_body
async def create_completion(request: Request, body: CompletionRequest) -> Response:
    return await streams.while_connected(request, _answer(request, body))


async def _answer(request: Request, body: CompletionRequest) -> Response:
    manager = http.get_manager(request)
    reply_id = body.rid if isinstance(body.rid, str) and body.rid else common.new_id("cmpl-")
    to_inputs = partial(body.to_inputs, reply_id, http.trace_headers(request))
    inputs = await http.compute(to_inputs, is_heavy=http.has_large_body(request))
    generation = await manager.submit(inputs)
    envelope = common.envelope(request, "text_completion", reply_id)
    choices = [
        _Choice(index, sequence, manager.tokenizer, body.echo)
        for index, sequence in enumerate(generation.sequences)
    ]
    if body.stream:
        with_usage = common.wants_stream_usage(request, body)
        return streams.EventStream(generation, _chunks(generation, choices, envelope, with_usage))
    outputs = await generation.collect()

    def respond() -> Response:
        whole = [choice.add(output) for choice, output in zip(choices, outputs, strict=True)]
        return http.json_response(envelope | {"choices": whole, "usage": common.usage(generation)})

    return await http.compute(respond, is_heavy=generation.is_large)


async def _chunks(
    generation: Generation, choices: list["_Choice"], envelope: Json, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    async for index, output in generation:
        if output.prompt_logprobs:
            choice = await http.compute(partial(choices[index].add, output), is_heavy=True)
        else:
            choice = choices[index].add(output)
        if choice["text"] or output.finish or output.logprobs:
            envelope["choices"] = [choice]
            yield streams.sse(envelope)
    if with_usage:
        yield streams.sse(envelope | {"choices": [], "usage": common.usage(generation)})
    yield streams.SSE_DONE


class _Choice:
    """Turns a sequence's outputs into choices: one for each chunk, or one for them all."""

    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer, echo: bool) -> None:
        self._index = index
        self._sequence = sequence
        self._tokenizer = tokenizer
        self._owes_prompt = echo
        self._logprobs = _Logprobs(tokenizer) if sequence.request.logprobs else None

    def add(self, output: Output) -> Json:
        finish = output.finish
        choice = {
            "index": self._index,
            "text": output.text,
            "logprobs": None,
            "finish_reason": None,
        }
        if self._owes_prompt:
            choice["text"] = self._prompt_text() + output.text
        if logprobs := self._logprobs:
            if self._owes_prompt:
                first = self._sequence.request.input_ids[0]
                logprobs.add_prompt(self._prompt_text(), first, output.prompt_logprobs)
            elif logprobs.offset is None:
                logprobs.offset = len(self._prompt_text())
            choice["logprobs"] = logprobs.take(output.logprobs)
        if finish:
            choice["finish_reason"] = "stop" if finish.type == "stop" else "length"
            choice["matched_stop"] = finish.matched
        self._owes_prompt = False
        return choice

    def _prompt_text(self) -> str:
        sequence = self._sequence
        return sequence.input.text or self._tokenizer.decode(
            sequence.request.input_ids, skip_special_tokens=False
        )


class _Logprobs:
    """The four parallel lists of the old format. Offsets count from the start of the prompt."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.offset: int | None = None
        self._token_bytes = tokenizer.token_bytes
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_prompt(self, text: str, first_id: int, rest: list[TokenLogprob]) -> None:
        offset = 0
        for token_id, position in [(first_id, None), *((at.token_id, at) for at in rest)]:
            piece = self._add_row(token_id, position, offset)
            # The tokenizer may have added a BOS or a space that the text does not have.
            spellings = (piece, piece.removeprefix(" "))
            offset += next((len(s) for s in spellings if text.startswith(s, offset)), 0)
        self.offset = len(text)

    def take(self, positions: list[TokenLogprob]) -> Json:
        offset = self.offset or 0
        for position in positions:
            offset += len(self._add_row(position.token_id, position, offset))
        rows, self._rows, self.offset = self._rows, [], offset
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[place] for row in rows] for place, name in enumerate(columns)}

    def _add_row(self, token_id: int, position: TokenLogprob | None, offset: int) -> str:
        """Returns the characters that the token completes."""
        data = self._token_bytes(token_id)
        label = common.token_label(data)
        if position is None:
            self._rows.append((label, None, None, offset))
        else:
            top: dict[str, float] = {}
            for other_id, logprob in (*position.top, (token_id, position.logprob)):
                top.setdefault(common.token_label(self._token_bytes(other_id)), logprob)
            self._rows.append((label, position.logprob, top, offset))
        return self._decode(data)
