"""Drives runners as a scheduler would, and collects every logprob."""

from itertools import pairwise

import numpy as np

from tests.models.families import LONG_PROMPT
from treadle.messages import LogprobOptions, Sampling, TokenizedRequest
from treadle.runner.interface import Chunk
from treadle.runner.model_runner import ModelRunner

PAGES_EACH = 20
REQUESTS = 3


def load(folder, threads=1, **options):
    pages = PAGES_EACH * REQUESTS
    pools = {"num_pages": pages, "num_window_pages": pages, "num_state_slots": REQUESTS}
    return ModelRunner(model_path=str(folder), threads=threads, **pools, **options)


def score(runner, token_ids, wanted_ids, chunk_size=29, others=(), first=1, slots=()):
    """The logprobs of `wanted_ids` at each position from `first` on. `others` share the steps.

    `chunk_size` may also be the positions at which chunks end. `slots` are their adapters'.
    """
    prompts = [*others, token_ids]
    requests = [_request(str(n), ids, wanted_ids, first) for n, ids in enumerate(prompts)]
    for request, slot in zip(requests, slots, strict=False):
        request.adapter_slot = slot
    for request in requests:
        runner.add(request)
    scored = []
    ends = chunk_size
    if isinstance(ends, int):
        ends = range(chunk_size, len(token_ids) + chunk_size, chunk_size)
    for start, end in pairwise([0, *ends]):
        running = [request for request in requests if start < len(request.input_ids)]
        result = runner.submit([_chunk(request, start, end) for request in running])()[-1]
        assert result.error is None
        scored += result.prompt_logprobs
    for request in requests:
        runner.remove(request)
    return np.array([[logprob for _, logprob in entry.requested] for entry in scored])


def check_no_bit_changes(load_with_threads):
    """With the chunks, the batch or the threads, over several blocks of attention."""
    prompt, wanted, runner = LONG_PROMPT, range(0, 200, 5), load_with_threads(1)
    alone = score(runner, prompt, wanted, len(prompt))
    # Token by token at the start and over the edges of the blocks.
    steps = [*range(1, 30), *range(120, 135), *range(250, 262), len(prompt)]
    assert np.array_equal(score(runner, prompt, wanted, steps), alone)
    assert np.array_equal(score(runner, prompt, wanted, 13, [prompt[::-1], prompt[::3]]), alone)
    assert np.array_equal(score(runner, prompt, wanted, 101, first=300), alone[299:])
    for threads in (3, 16):
        steps = [170, 306, 307, 308, len(prompt)]
        assert np.array_equal(score(load_with_threads(threads), prompt, wanted, steps), alone)


def _request(key, token_ids, wanted_ids, first):
    return TokenizedRequest(
        key=key,
        rid=key,
        reply_to="",
        input_ids=token_ids,
        sampling=Sampling(max_new_tokens=0),
        logprobs=LogprobOptions(token_ids=list(wanted_ids), prompt_start=first),
    )


def _chunk(request, start, end):
    number = int(request.key)
    pages = list(range(number, PAGES_EACH * REQUESTS, REQUESTS))
    return Chunk(
        request,
        request.input_ids,
        start,
        min(end, len(request.input_ids)),
        pages,
        score_from=request.logprobs.prompt_start,
        window_pages=pages[::-1],
        state_slot=number,
    )
