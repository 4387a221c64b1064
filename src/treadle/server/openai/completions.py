"""`/v1/completions`: prompts as text or token ids, with no template."""

import codecs
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastapi import Request, Response

from treadle import limits
from treadle.frontend.generation import Generation, Sequence
from treadle.frontend.inputs import GenerateInput
from treadle.messages import Output, TokenLogprob
from treadle.server import http, streams
from treadle.server.chat_body import Body, read_body
from treadle.server.openai import common
from treadle.server.openai.common import Json
from treadle.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16


@dataclass(frozen=True)
class _Call:
    id: str
    inputs: list[GenerateInput]
    echo: bool
    stream_usage: bool


async def create_completion(request: Request) -> Response:
    call = await read_body(request, partial(_read_call, request))
    return await streams.while_connected(request, _answer(request, call))


def _read_call(request: Request, body: Body) -> _Call:
    body.refuse("suffix", reason="is not supported: write the model's own markers into the prompt")
    settings = common.read_settings(body, "prompt")
    settings.sampling_params.setdefault("max_new_tokens", DEFAULT_MAX_TOKENS)
    if body.integer("best_of", 1, 1) not in (1, body.get("n")):
        raise body.error("best_of", "is not supported: ask for n replies with logprobs, and choose")
    echo, top = body.boolean("echo"), body.integer("logprobs", None, 0, limits.MAX_TOP_LOGPROBS)
    settings.return_logprob, settings.top_logprobs_num = top is not None, top or 0
    settings.logprob_start_len = 0 if echo else -1
    settings.trace_headers = http.trace_headers(request)
    prompts, rid = _prompts(body), body.get("rid")
    reply_id = rid if isinstance(rid, str) and rid else common.new_id("cmpl-")
    rids = rid if isinstance(rid, list) else [rid or reply_id] * len(prompts)
    if len(rids) != len(prompts):
        raise body.must_be("rid", "a string, or a list with one for each prompt")
    inputs = [
        replace(settings, rid=name, **{"text" if isinstance(prompt, str) else "input_ids": prompt})
        for prompt, name in zip(prompts, rids, strict=True)
    ]
    return _Call(reply_id, inputs, echo, common.wants_stream_usage(request, body))


def _prompts(body: Body) -> list[Any]:
    prompt = body.get("prompt")
    if not isinstance(prompt, str | list):
        raise body.must_be("prompt", "a string, a list of token ids, or a list of either")
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    if len(prompt) > limits.MAX_SEQUENCES:
        raise body.error(
            "prompt", f"has {len(prompt)} prompts; the limit is {limits.MAX_SEQUENCES}"
        )
    if not all(isinstance(item, str | list) for item in prompt):
        raise body.must_be("prompt", "a list of strings or of lists of token ids")
    return prompt


async def _answer(request: Request, call: _Call) -> Response:
    manager = http.get_manager(request)
    generation = await manager.submit(call.inputs)
    envelope = common.envelope(request, "text_completion", call.id)
    choices = [
        _Choice(index, sequence, manager.tokenizer, call.echo)
        for index, sequence in enumerate(generation.sequences)
    ]
    if call.inputs[0].stream:
        return streams.EventStream(generation, _chunks(generation, choices, envelope, call))
    outputs = await generation.collect()

    def respond() -> Response:
        whole = [choice.add(output) for choice, output in zip(choices, outputs, strict=True)]
        return http.json_response(envelope | {"choices": whole, "usage": common.usage(generation)})

    return await http.compute(respond, is_heavy=generation.is_large)


async def _chunks(
    generation: Generation, choices: list["_Choice"], envelope: Json, call: _Call
) -> AsyncGenerator[bytes, None]:
    async for index, output in generation:
        if output.prompt_logprobs:
            choice = await http.compute(partial(choices[index].add, output), is_heavy=True)
        else:
            choice = choices[index].add(output)
        if choice["text"] or output.finish or output.logprobs:
            envelope["choices"] = [choice]
            yield streams.sse(envelope)
    if call.stream_usage:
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
