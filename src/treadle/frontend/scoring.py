"""How likely each of a few label tokens is to come next: `/v1/score` and `Engine.score`."""

import asyncio
import math
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from treadle import limits
from treadle.errors import RequestError
from treadle.frontend.fields import Body, must_be, token_ids
from treadle.frontend.generation import Pacer
from treadle.frontend.inputs import GenerateInput, Name, model_name
from treadle.frontend.shapes import Deferred, TokenId
from treadle.frontend.tokenizer_manager import TokenizerManager

_COUNTED_CHARS = 2**16  # of the query, before the prompts are built
_NAMES = {"text": "items", "input_ids": "items", "token_ids_logprob": "label_token_ids"}


class ScoreRequest(Body):
    query: str | list[TokenId]
    items: Deferred[list[str] | list[list[TokenId]]]  # of the query's kind
    label_token_ids: Annotated[
        list[TokenId], Meta(min_length=1, max_length=limits.MAX_LOGPROB_TOKEN_IDS)
    ]
    apply_softmax: bool = False
    item_first: bool = False
    model: Any = None
    lora_path: Name | None = None


@dataclass(frozen=True)
class Scores:
    scores: list[list[float]]  # for each item, one probability per label
    prompt_tokens: int


async def score(
    manager: TokenizerManager, body: ScoreRequest, trace_headers: dict[str, str] | None = None
) -> Scores:
    manager.tasks.require("generate")
    vocab_size = manager.model_config.vocab_size
    labels = token_ids(body.label_token_ids, "label_token_ids", vocab_size)
    prompts = await asyncio.to_thread(_prompts, body, manager)
    inputs = [
        GenerateInput(
            text=prompt if isinstance(prompt, str) else None,
            input_ids=None if isinstance(prompt, str) else prompt,
            sampling_params={"max_new_tokens": 1, "temperature": 0},
            field_names=_NAMES,
            return_logprob=True,
            token_ids_logprob=labels,
            return_text=False,
            model=model_name(body.model),
            lora_path=body.lora_path,
            trace_headers=trace_headers or {},
        )
        for prompt in prompts
    ]
    generation = await manager.submit(inputs)
    rows, pacer = [], Pacer()
    for output in await generation.collect():
        await pacer.pause_if_due()
        if not output.logprobs:
            raise RequestError("the request was aborted before it was scored", status=503)
        logprobs = [logprob for _, logprob in output.logprobs[0].requested]
        rows.append(softmax(logprobs) if body.apply_softmax else [math.exp(x) for x in logprobs])
    return Scores(rows, sum(sequence.prompt_tokens for sequence in generation.sequences))


def _prompts(body: ScoreRequest, manager: TokenizerManager) -> list[Any]:
    vocab_size = manager.model_config.vocab_size
    query = (
        body.query if isinstance(body.query, str) else token_ids(body.query, "query", vocab_size)
    )
    items: Any = body.items
    if isinstance(items, str):
        items = [items]
    if not (isinstance(items, list) and items and all(isinstance(i, type(query)) for i in items)):
        kind = "strings" if isinstance(query, str) else "lists of token ids"
        raise must_be("items", f"a list of {kind}, like the query", body.items)
    # Each prompt holds a copy of the query.
    ids = manager.tokenizer.encode(query[:_COUNTED_CHARS]) if isinstance(query, str) else query
    for size, limit, what in (
        (1, limits.MAX_SEQUENCES, "prompts"),
        (len(ids), limits.MAX_CALL_TOKENS, "tokens"),
        (len(query), limits.MAX_BODY_BYTES, "characters"),
    ):
        if len(items) * size > limit:
            problem = f"are too many for one request with this query: the limit is {limit} {what}"
            raise body.field_error("items", problem)
    return [item + query if body.item_first else query + item for item in items]


def softmax(logprobs: list[float]) -> list[float]:
    largest = max(logprobs)
    weights = [math.exp(logprob - largest) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]
