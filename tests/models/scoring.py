"""Drives runners as a scheduler would, and collects every logprob."""

import numpy as np

from treadle.messages import LogprobOptions, Sampling, TokenizedRequest
from treadle.runner.interface import Chunk
from treadle.runner.model_runner import ModelRunner

PAGES_EACH = 8
REQUESTS = 3


def load(folder, threads=1, **options):
    pages = PAGES_EACH * REQUESTS
    pools = {"num_pages": pages, "num_window_pages": pages, "num_state_slots": REQUESTS}
    return ModelRunner(model_path=str(folder), threads=threads, **pools, **options)


def score(runner, token_ids, wanted_ids, chunk_size=29, others=(), first=1):
    """The logprobs of `wanted_ids` at each position from `first` on. `others` share the steps."""
    prompts = [*others, token_ids]
    requests = [_request(str(n), ids, wanted_ids, first) for n, ids in enumerate(prompts)]
    for request in requests:
        runner.add(request)
    scored = []
    for start in range(0, len(token_ids), chunk_size):
        running = [request for request in requests if start < len(request.input_ids)]
        result = runner.submit([_chunk(request, start, chunk_size) for request in running])()[-1]
        assert result.error is None
        scored += result.prompt_logprobs
    for request in requests:
        runner.remove(request)
    return np.array([[logprob for _, logprob in entry.requested] for entry in scored])


def _request(key, token_ids, wanted_ids, first):
    return TokenizedRequest(
        key=key,
        rid=key,
        reply_to="",
        input_ids=token_ids,
        sampling=Sampling(max_new_tokens=0),
        logprobs=LogprobOptions(token_ids=list(wanted_ids), prompt_start=first),
    )


def _chunk(request, start, size):
    number = int(request.key)
    pages = list(range(number, PAGES_EACH * REQUESTS, REQUESTS))
    return Chunk(
        request,
        request.input_ids,
        start,
        min(start + size, len(request.input_ids)),
        pages,
        score_from=request.logprobs.prompt_start,
        window_pages=pages[::-1],
        state_slot=number,
    )
