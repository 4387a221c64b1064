"""A runner with no model, whose KV memory remembers what was written where."""

from copy import deepcopy
from typing import NamedTuple

from treadle.config.model_config import PAGE_SIZE
from treadle.errors import ModelError, RequestError
from treadle.messages import TokenLogprob
from treadle.runner.interface import ChunkResult


def hashed(token_ids):
    """A next token that depends on the whole history."""
    return hash(tuple(token_ids)) % 50_000


def repetitive(token_ids):
    """Mostly a function of the last token, so that drafts both hit and miss."""
    return (token_ids[-1] + 1) % 7 if hashed(token_ids) % 6 else hashed(token_ids) % 11


def logprob(token_ids, position):
    return TokenLogprob(token_ids[position], -float(hashed(token_ids[: position + 1])))


class Work(NamedTuple):
    key: str
    start: int
    end: int
    drafted: int
    weights: str


class FakeRunner:
    """Fails the test if a chunk reads a slot that does not hold its own history."""

    def __init__(self, num_pages, model=hashed, max_steps_in_flight=1, free_tokens_per_step=16):
        self.max_steps_in_flight = max_steps_in_flight
        self.free_tokens_per_step = free_tokens_per_step
        self.model = model
        self.weights = "first"
        self.memory = [[None] * PAGE_SIZE for _ in range(num_pages)]
        self.known = set()
        self.compiling = set()
        self.bad_grammars = set()
        self.fail_at = {}  # key -> the position whose computation fails
        self.grammar_ends_at = {}  # key -> the length at which its grammar is complete
        self.steps = []
        self.unfinished = []

    def describe(self):
        return {"kernels": "fake"}

    def add(self, request):
        assert request.key not in self.known
        self.known.add(request.key)

    def is_ready(self, request):
        if request.key in self.bad_grammars:
            raise RequestError("the grammar is too large")
        return request.key not in self.compiling

    def remove(self, request):
        assert all(c.request is not request for chunks in self.unfinished for c in chunks)
        self.known.remove(request.key)

    def update_weights(self, model_path):
        assert not self.unfinished
        if model_path == "missing":
            raise ModelError("missing has no config.json")
        self.weights = model_path

    def submit(self, chunks):
        self.unfinished.append(chunks)
        assert len(self.unfinished) <= self.max_steps_in_flight
        self._check_no_written_page_is_shared()
        self.steps.append(
            [Work(c.request.key, c.start, c.end, len(c.draft), self.weights) for c in chunks]
        )
        lists = deepcopy([(c.token_ids, c.pages) for c in chunks])

        def wait():
            assert self.unfinished.pop(0) is chunks
            assert [(c.token_ids, c.pages) for c in chunks] == lists
            # Last to first, so that no chunk can count on what another writes in the same step.
            return [self._run(chunk) for chunk in reversed(chunks)][::-1]

        return wait

    def _check_no_written_page_is_shared(self):
        chunks = [chunk for step in self.unfinished for chunk in step]
        assert len({chunk.request.key for chunk in chunks}) == len(chunks)
        written = [page for c in chunks for page in c.pages[c.start // PAGE_SIZE :]]
        read = {page for c in chunks for page in c.pages[: c.start // PAGE_SIZE]}
        assert len(set(written)) == len(written) and read.isdisjoint(written)

    def _run(self, chunk):
        request = chunk.request
        assert request.key in self.known and request.key not in self.compiling
        assert 0 <= chunk.start < chunk.end <= len(chunk.token_ids)
        assert not (chunk.draft and request.sampling.grammar)
        fails = chunk.start <= self.fail_at.get(request.key, -1) < chunk.end
        state = hash((self.weights, request.cache_salt))
        for position, token in enumerate(chunk.token_ids[: chunk.end] + chunk.draft):
            state = hash((state, token))
            page = self.memory[chunk.pages[position // PAGE_SIZE]]
            if position < chunk.start:
                assert page[position % PAGE_SIZE] == state, f"{request.key} at {position}"
            else:
                page[position % PAGE_SIZE] = None if fails else state
        if fails:
            return ChunkResult(error="the logits are not finite")
        result = ChunkResult()
        if chunk.score_from is not None:
            last = min(chunk.end, len(request.input_ids) - 1)
            positions = range(max(chunk.score_from, chunk.start + 1), last + 1)
            result.prompt_logprobs = [logprob(chunk.token_ids, p) for p in positions]
        if chunk.end == len(chunk.token_ids) and request.sampling.max_new_tokens:
            self._sample(chunk, result)
        return result

    def _sample(self, chunk, result):
        tokens = list(chunk.token_ids)
        for guess in [*chunk.draft, None]:
            tokens.append(self.model(tokens))
            result.token_ids.append(tokens[-1])
            if chunk.request.logprobs:
                result.logprobs.append(logprob(tokens, len(tokens) - 1))
            if tokens[-1] != guess:
                break
        result.grammar_finished = len(tokens) == self.grammar_ends_at.get(chunk.request.key)
