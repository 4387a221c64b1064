"""How likely each of a few label tokens is to come next: `/v1/score` and `Engine.score`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle import limits
from treadle.errors import RequestError
from treadle.frontend.fields import Fields
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.tokenizer_manager import TokenizerManager

SCORE_FIELDS = frozenset(("query", "items", "label_token_ids", "apply_softmax", "item_first"))
_NAMES = {"text": "items", "input_ids": "items", "token_ids_logprob": "label_token_ids"}


@dataclass(frozen=True)
class Scores:
    scores: list[list[float]]  # for each item, one probability per label
    prompt_tokens: int


async def score(
    manager: TokenizerManager,
    values: Mapping[str, Any],
    trace_headers: dict[str, str] | None = None,
) -> Scores:
    fields = Fields(values)
    vocab_size = manager.model_config.vocab_size
    labels = fields.token_ids("label_token_ids", vocab_size, limits.MAX_LOGPROB_TOKEN_IDS)
    if not labels:
        raise fields.must_be("label_token_ids", "a list of at least one token id")
    apply_softmax = fields.boolean("apply_softmax")
    inputs = [
        GenerateInput(
            text=prompt if isinstance(prompt, str) else None,
            input_ids=None if isinstance(prompt, str) else prompt,
            sampling_params={"max_new_tokens": 1, "temperature": 0},
            field_names=_NAMES,
            return_logprob=True,
            token_ids_logprob=labels,
            return_text=False,
            trace_headers=trace_headers or {},
        )
        for prompt in _prompts(fields, vocab_size)
    ]
    generation = await manager.submit(inputs)
    rows = []
    for output in await generation.collect():
        if not output.logprobs:
            raise RequestError("the request was aborted before it was scored", status=503)
        logprobs = [logprob for _, logprob in output.logprobs[0].requested]
        rows.append(_softmax(logprobs) if apply_softmax else [math.exp(x) for x in logprobs])
    return Scores(rows, sum(sequence.prompt_tokens for sequence in generation.sequences))


def _prompts(fields: Fields, vocab_size: int) -> list[Any]:
    query, items = fields.get("query"), fields.get("items")
    if isinstance(query, list):
        query = fields.token_ids("query", vocab_size)
    elif not isinstance(query, str):
        raise fields.must_be("query", "a string or a list of token ids")
    if isinstance(items, str):
        items = [items]
    if not (isinstance(items, list) and items and all(isinstance(i, type(query)) for i in items)):
        kind = "strings" if isinstance(query, str) else "lists of token ids"
        raise fields.must_be("items", f"a list of {kind}, like the query")
    # Each prompt holds a copy of the query.
    if len(items) > limits.MAX_SEQUENCES or len(items) * len(query) > limits.MAX_BODY_BYTES:
        raise fields.error("items", "are too many for one request with this query")
    item_first = fields.boolean("item_first")
    return [item + query if item_first else query + item for item in items]


def _softmax(logprobs: list[float]) -> list[float]:
    largest = max(logprobs)
    weights = [math.exp(logprob - largest) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]
