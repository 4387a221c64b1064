"""SGLang's request and result shapes, which `/generate` and `Engine` share."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from treadle import limits
from treadle.frontend.fields import Fields, is_nested
from treadle.frontend.generation import Generation, Sequence
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.frontend.validation import read_cache_salt
from treadle.messages import Finish, Output, TokenLogprob
from treadle.text.tokenizer import Tokenizer

Result = dict[str, Any]

DEFAULT_MAX_NEW_TOKENS = 128
_UNSUPPORTED = (
    *("input_embeds", "image_data", "audio_data", "video_data", "lora_path", "session_params"),
    *("return_hidden_states", "return_routed_experts", "custom_logit_processor"),
    "data_parallel_rank",
)
_PER_PROMPT = (
    *("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"),
    *("priority", "cache_salt", "extra_key", "rid"),
)
GENERATE_FIELDS = frozenset(
    (
        *("text", "input_ids", "stream", "token_ids_logprob", "return_text_in_logprobs"),
        *_PER_PROMPT,
        *_UNSUPPORTED,
    )
)


class GenerateCall:
    """The fields of `/generate`. `names` renames them in errors; `bounded` is `submit`'s."""

    def __init__(
        self,
        values: Mapping[str, Any],
        *,
        names: dict[str, str] | None = None,
        trace_headers: dict[str, str] | None = None,
        bounded: bool = True,
    ) -> None:
        fields = Fields(values, names)
        for key in _UNSUPPORTED:
            value = fields.get(key)
            if any(value) if isinstance(value, list) else value:
                raise fields.error(key, "is not supported")
        self.stream = fields.boolean("stream")
        self._text_in_logprobs = fields.boolean("return_text_in_logprobs")
        self._bounded = bounded
        batch_size = _batch_size(fields, bounded)
        self._is_batch = batch_size is not None
        items = [values] if batch_size is None else _split_batch(fields, batch_size)
        self.inputs = [_to_input(item, names or {}, trace_headers or {}) for item in items]
        for request in self.inputs:
            request.stream = self.stream

    async def submit(self, manager: TokenizerManager) -> Generation:
        return await manager.submit(self.inputs, bounded=self._bounded)

    async def run(self, manager: TokenizerManager) -> Result | list[Result]:
        """Submit it and wait for the whole result: a list for a batch or `n` > 1."""
        generation = await self.submit(manager)
        pairs = zip(generation.sequences, await generation.collect(), strict=True)
        built = (self._builder(manager, sequence).add(output) for sequence, output in pairs)
        results = await asyncio.to_thread(list, built) if generation.is_large else list(built)
        return results if self._is_batch or len(results) > 1 else results[0]

    async def results(
        self, manager: TokenizerManager, generation: Generation
    ) -> AsyncGenerator[Result, None]:
        """The stream of cumulative results, given what `submit` returned."""
        builders = [self._builder(manager, sequence) for sequence in generation.sequences]
        is_indexed = self._is_batch or len(builders) > 1
        async with generation:
            async for index, output in generation:
                result = builders[index].add(output)
                if is_indexed:
                    result["index"] = index
                yield result

    def _builder(self, manager: TokenizerManager, sequence: Sequence) -> "_ResultBuilder":
        return _ResultBuilder(sequence, manager.tokenizer if self._text_in_logprobs else None)


def _batch_size(fields: Fields, bounded: bool) -> int | None:
    text, input_ids = fields.get("text"), fields.get("input_ids")
    if not isinstance(text, list) and not is_nested(input_ids):
        return None
    key = "text" if isinstance(text, list) else "input_ids"
    size = len(fields.get(key))
    if not size:
        raise fields.error(key, "is empty")
    if bounded and size > limits.MAX_SEQUENCES:
        raise fields.error(key, f"has {size} prompts; the limit is {limits.MAX_SEQUENCES}")
    return size


def _split_batch(fields: Fields, size: int) -> list[dict[str, Any]]:
    """Each field holds one value for all prompts, or a list with one for each."""
    columns = {}
    for key in ("text", "input_ids", "token_ids_logprob", *_PER_PROMPT):
        value = fields.get(key)
        if key == "rid" and isinstance(value, str):
            value = [f"{value}_{i}" for i in range(size)]
        is_column = isinstance(value, list)
        if is_column and key == "token_ids_logprob":
            is_column = any(item is None or isinstance(item, list) for item in value)
        if is_column and len(value) != size:
            raise fields.error(key, f"has {len(value)} items for {size} prompts")
        columns[key] = value if is_column else [value] * size
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _to_input(
    item: Mapping[str, Any], names: dict[str, str], trace_headers: dict[str, str]
) -> GenerateInput:
    fields = Fields(item, names)
    return GenerateInput(
        text=item.get("text"),
        input_ids=item.get("input_ids"),
        # A null, unlike a missing key, lifts the limit.
        sampling_params={"max_new_tokens": DEFAULT_MAX_NEW_TOKENS}
        | fields.mapping("sampling_params"),
        field_names=names,
        rid=item.get("rid"),
        return_logprob=fields.boolean("return_logprob"),
        logprob_start_len=fields.integer("logprob_start_len", -1, -1),
        top_logprobs_num=fields.integer("top_logprobs_num", 0, 0, limits.MAX_TOP_LOGPROBS),
        token_ids_logprob=item.get("token_ids_logprob"),
        priority=fields.integer("priority", 0, -(2**63), 2**63 - 1),
        cache_salt=read_cache_salt(fields),
        trace_headers=trace_headers,
    )


class _ResultBuilder:
    """Adds up one sequence's outputs. Each result is a snapshot that later ones leave alone."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer | None) -> None:
        self._sequence = sequence
        self._tokenizer = tokenizer  # None leaves the text out of logprobs
        self._text = ""
        self._token_ids: list[int] = []
        self._weight_version = ""
        self._logprobs: dict[str, list[Any]] = {}
        if sequence.request.logprobs:
            self._start_logprobs()

    def add(self, output: Output) -> Result:
        sequence, stats = self._sequence, self._sequence.stats
        self._text += output.text
        self._token_ids = self._token_ids + output.token_ids
        self._weight_version = output.weight_version or self._weight_version
        meta: Result = {
            "id": sequence.request.rid,
            "finish_reason": _finish_reason(output.finish, len(self._token_ids)),
            "prompt_tokens": sequence.prompt_tokens,
            "completion_tokens": len(self._token_ids),
            "cached_tokens": sequence.cached_tokens,
            "weight_version": self._weight_version,
            "total_retractions": stats.retractions if stats else 0,
        }
        if self._logprobs:
            self._add_logprobs("input", output.prompt_logprobs)
            self._add_logprobs("output", output.logprobs)
            meta |= self._logprobs
        if output.finish:
            meta["e2e_latency"] = sequence.finished_at - sequence.received_at
            if stats and stats.drafted_tokens:
                meta["spec_verify_ct"] = stats.verify_steps
                meta["spec_accept_length"] = 1 + stats.accepted_tokens / stats.verify_steps
                meta["spec_accept_rate"] = stats.accepted_tokens / stats.drafted_tokens
        return {"text": self._text, "output_ids": self._token_ids, "meta_info": meta}

    def _start_logprobs(self) -> None:
        request, first = self._sequence.request, self._sequence.unscored_prompt_ids
        assert request.logprobs
        self._logprobs["input_token_logprobs"] = [self._entry(i, None) for i in first]
        self._logprobs["output_token_logprobs"] = []
        wanted = {"top": request.logprobs.top, "token_ids": request.logprobs.token_ids}
        for kind in wanted:
            if wanted[kind]:
                self._logprobs[f"input_{kind}_logprobs"] = [None] * len(first)
                self._logprobs[f"output_{kind}_logprobs"] = []

    def _add_logprobs(self, side: str, positions: list[TokenLogprob]) -> None:
        if not positions:
            return
        new = {
            "token": [self._entry(p.token_id, p.logprob) for p in positions],
            "top": [[self._entry(*pair) for pair in p.top] for p in positions],
            "token_ids": [[self._entry(*pair) for pair in p.requested] for p in positions],
        }
        for kind, entries in new.items():
            if (key := f"{side}_{kind}_logprobs") in self._logprobs:
                self._logprobs[key] = self._logprobs[key] + entries

    def _entry(self, token_id: int, logprob: float | None) -> list[Any]:
        text = self._tokenizer.token_text(token_id) if self._tokenizer else None
        return [logprob, token_id, text]


def _finish_reason(finish: Finish | None, length: int) -> Result | None:
    if finish is None:
        return None
    if finish.type == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.type == "length":
        return {"type": "length", "length": length}
    return {"type": "abort", "message": finish.message, "status_code": None, "err_type": None}
