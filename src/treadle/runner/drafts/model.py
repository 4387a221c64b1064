"""Drafts from a small model with the same vocabulary."""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.backends.execution import Backend, Draw, Rules, Span
from treadle.messages import LogprobOptions, Sampling, TokenizedRequest
from treadle.runner.drafts.draft import Draft
from treadle.units import PAGE_SIZE

_PROBE_INTERVAL = 16  # steps between two tries, while its guesses do not pay
_CONFIDENCES = 5  # kinds of guess, by the probability that the small model gives them


@dataclass
class _Reading:
    """How far the small model has read a request."""

    rules: Rules
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    guesses: list[int] = field(default_factory=list)  # whose KV follows that
    first_right: float = 0.7  # a moving average
    last_guess: tuple[int, int] | None = None  # a position and its token
    rests: int = 0


class ModelDrafter:
    """Its KV lies under the large model's page numbers, so it shares cached prefixes too.

    It reads only when it is asked to draft, and so costs nothing under load.
    """

    def __init__(self, backend: Backend, vocab_size: int, positions: int, cost: float) -> None:
        """`cost` is that of one of its steps, in steps of the large model."""
        self._backend, self._vocab_size, self._cost = backend, vocab_size, cost
        self._positions = positions
        self._readings: dict[str, _Reading] = {}
        self._contents: dict[int, int] = {}  # by full page, a hash of the tokens up to its end

    def improve(self, drafts: list[Draft]) -> None:
        active, room = [], self._backend.forward_rows
        for draft in (it for it in drafts if len(it.known) + it.limit <= self._positions):
            reading = self._readings.get(draft.request.key) or self._open(draft.request)
            # A long match in the text is free, and likelier.
            if sum(draft.chances) < 2 and room and self._is_due(draft, reading):
                span = self._unread(draft, reading, room)
                room -= len(span.token_ids)
                active.append((draft, reading, span))
        ready = [it for it in active if it[1].computed == len(it[0].known)]
        behind = [it for it in active if it[1].computed < len(it[0].known)]
        spans = [span for _, _, span in (*ready, *behind)]
        for draft, _, _ in ready:
            draft.cut(0)
        while spans:
            self._guess(spans, [(draft, reading) for draft, reading, _ in ready])
            ready = [it for it in ready if self._goes_on(it[0], it[1], len(drafts))]
            spans = [self._next_span(draft, reading) for draft, reading, _ in ready]

    def finish(self, request: TokenizedRequest, token_ids: list[int]) -> None:
        self._readings.pop(request.key, None)

    def _open(self, request: TokenizedRequest) -> _Reading:
        # The same noise gives the same token only where candidates are walked in the same order.
        given = request.sampling
        temperature = 0.0 if given.top_k or given.top_p < 1 else given.temperature
        sampling = Sampling(max_new_tokens=1, seed=given.seed, temperature=temperature)
        rules = self._backend.rules(replace(request, sampling=sampling, logprobs=LogprobOptions()))
        return self._readings.setdefault(request.key, _Reading(rules))

    def _is_due(self, draft: Draft, reading: _Reading) -> bool:
        if reading.last_guess and reading.last_guess[0] < len(draft.known):
            (position, token), reading.last_guess = reading.last_guess, None
            reading.first_right += ((draft.known[position] == token) - reading.first_right) / 8
        reading.rests += 1
        if reading.first_right > self._cost + draft.row_cost or reading.rests >= _PROBE_INTERVAL:
            reading.rests = 0
        return not reading.rests

    def _unread(self, draft: Draft, reading: _Reading, room: int) -> Span:
        """The next tokens that it must read, which are then counted as read."""
        known, pages = draft.known, draft.pages
        start = first_page = reading.computed
        for guess, token in zip(reading.guesses, known[start:-1], strict=False):
            if guess != token:
                break
            start += 1
        if reading.pages != pages[: len(reading.pages)]:  # preempted, or given the tree's copies
            start = first_page = 0
        reading.pages, reading.guesses = pages[: len(known) // PAGE_SIZE + 1], []
        first_page //= PAGE_SIZE
        content = self._contents.get(pages[first_page - 1], 0) if first_page else 0
        content = content or hash(draft.request.cache_salt)
        for index in range(first_page, len(known) // PAGE_SIZE):
            end = (index + 1) * PAGE_SIZE
            if end > start + room:
                break
            content = hash((content, *known[end - PAGE_SIZE : end]))
            if self._contents.get(pages[index]) == content and end - PAGE_SIZE <= start:
                start = max(start, min(end, len(known) - 1))
            self._contents[pages[index]] = content
        reading.computed = min(start + room, len(known))
        for page in pages[reading.computed // PAGE_SIZE :]:
            self._contents.pop(page, None)
        return Span(known[start : reading.computed], start, pages, pages)

    def _guess(self, spans: list[Span], ready: list[tuple[Draft, _Reading]]) -> None:
        """The first spans are of those that are ready."""
        ends, backend = [-1], self._backend
        for span in spans[: len(ready)]:
            ends.append(ends[-1] + len(span.token_ids))
        backend.forward(spans, ends[1:])
        if not ready:
            return
        backend.logits(0, len(ready))
        draws = [Draw(it.rules, len(draft.known) + len(draft.tokens)) for draft, it in ready]
        for (draft, reading), drawn in zip(ready, backend.sample(draws)(), strict=True):
            if not 0 <= drawn.token_id < self._vocab_size:
                draft.limit = len(draft.tokens)
                continue
            if not draft.tokens:
                reading.last_guess = len(draft.known), drawn.token_id
            level = min(int(math.exp(drawn.logprob) * _CONFIDENCES), _CONFIDENCES - 1)
            draft.add(drawn.token_id, ("model", level), (level + 1.5) / (_CONFIDENCES + 1))

    def _goes_on(self, draft: Draft, reading: _Reading, sharing: int) -> bool:
        """Whether one more token is likely to add more to the rate than its time takes from it."""
        each = self._cost / sharing + draft.row_cost
        rate = (1 + sum(draft.chances)) / (1 / sharing + len(draft.tokens) * each)
        return draft.is_open and draft.chance * reading.first_right > rate * each

    def _next_span(self, draft: Draft, reading: _Reading) -> Span:
        reading.guesses.append(draft.tokens[-1])
        position = len(draft.known) + len(draft.tokens) - 1
        return Span(draft.tokens[-1:], position, draft.pages, draft.pages)
