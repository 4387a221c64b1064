"""What runs in the next step: admission, the token budget and preemption."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from treadle.config.model_config import PAGE_SIZE
from treadle.messages import Finish
from treadle.runner.interface import Chunk, ChunkResult
from treadle.scheduler.limits import Limits
from treadle.scheduler.ngram import NgramDrafter
from treadle.scheduler.radix_cache import RadixCache
from treadle.scheduler.sequence import Sequence
from treadle.scheduler.waiting_queue import WaitingQueue

MAX_YIELDS = 3  # after this many preemptions, a low priority no longer makes a request the victim


@dataclass(slots=True)
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    decodes: int = 0  # the first chunks; the others are parts of prompts
    prompt_tokens: int = 0

    def add(self, sequence: Sequence, tokens: int) -> None:
        sequence.in_flight = True
        start = sequence.computed
        request, token_ids, pages = sequence.request, sequence.token_ids, sequence.pages
        self.sequences.append(sequence)
        self.chunks.append(
            Chunk(request, token_ids, start, start + tokens, pages, [], sequence.score_from)
        )


class Batcher:
    """Plans steps. A sequence is in at most one unfinished step, and is left alone meanwhile."""

    def __init__(self, limits: Limits, cache: RadixCache, queue: WaitingQueue) -> None:
        self.running: dict[Sequence, None] = {}  # in the order of admission
        self.starts = self.retractions = 0
        self._prefilling: dict[Sequence, None] = {}  # those of them that cannot decode yet
        self.limits = limits
        self._cache = cache
        self._queue = queue
        self._stalled = False  # nothing has happened that could let another request start
        self._odd_step = False

    def enqueue(self, sequence: Sequence) -> None:
        self._queue.add(sequence)
        self._stalled = False

    def admit(self, *, preempted_only: bool = False) -> None:
        """Start waiting requests while there are slots, pages and prompt budget for them."""
        if self._stalled:
            return
        backlog = sum(sequence.remaining for sequence in self._prefilling)
        while self._queue and len(self.running) < self.limits.requests:
            sequence = self._queue.first_preempted()
            if sequence is None and not preempted_only:
                sequence = self._queue.overdue() or self._choose(backlog)
            if sequence is None or not self._fits(sequence):
                break
            self._start(sequence)
            backlog += sequence.remaining
        self._stalled = not preempted_only

    def plan(self) -> Step:
        """Spend the budget: a token for each decoding request, then prompts, then drafts."""
        step, limits = Step(), self.limits
        for sequence in self._decoders():
            step.add(sequence, 1)
        step.decodes = len(step.chunks)
        if self._prefilling:
            self._add_prompts(step, min(limits.prompt_tokens, limits.tokens - step.decodes))
        if limits.draft_tokens:
            self._add_drafts(step, limits.free_tokens - step.decodes - step.prompt_tokens)
        return step

    def complete(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> Finish | None:
        """Take in one chunk's result. Return why the sequence ends, if it does."""
        length = len(sequence.token_ids)
        finish = sequence.advance(chunk.end, result)
        if sequence.computed // PAGE_SIZE > sequence.node.depth:
            self._cache.publish(sequence)
        if sequence in self._prefilling:
            self._stalled = False
            if result.token_ids:
                del self._prefilling[sequence]
        elif chunk.draft and sequence.drafter and result.token_ids:
            accepted = len(sequence.token_ids) - length - 1
            sequence.drafter.record(len(chunk.draft), accepted)
            sequence.stats.verify_steps += 1
            sequence.stats.drafted_tokens += len(chunk.draft)
            sequence.stats.accepted_tokens += accepted
        return finish

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, wherever it is, and give back its pages."""
        self._queue.discard(sequence)
        self.running.pop(sequence, None)
        self._prefilling.pop(sequence, None)
        self._cache.release(sequence)
        self._stalled = False

    def preempt_all(self) -> None:
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)

    def _choose(self, backlog: int) -> Sequence | None:
        """The policy's choice if it can start, or else a much shorter request that can."""
        first, shortest = self._queue.first(), self._queue.shortest()
        if self._has_budget(first, backlog) and self._fits(first):
            return first
        much_shorter = 2 * self._cache.uncached_tokens(shortest) < self._cache.uncached_tokens(
            first
        )
        return shortest if much_shorter and self._has_budget(shortest, backlog) else None

    def _has_budget(self, sequence: Sequence, backlog: int) -> bool:
        """Whether the prompts that it has to wait for leave room in a step.

        It waits neither for a lower priority nor for a long prompt of more than twice its size.
        """
        budget = self.limits.prompt_tokens
        if backlog < budget:
            return True
        priority = sequence.request.priority
        long = max(budget, 2 * self._cache.uncached_tokens(sequence))
        ahead = sum(
            other.remaining
            for other in self._prefilling
            if other.request.priority >= priority and other.remaining <= long
        )
        return ahead < budget

    def _fits(self, sequence: Sequence) -> bool:
        """Optimistic: room for the tokens it has, and one more page for each running request."""
        return self._cache.pages_to_start(sequence) + len(self.running) <= self._cache.available

    def _start(self, sequence: Sequence) -> None:
        self._queue.take(sequence)
        self.starts += 1
        self._cache.reuse(sequence)
        has_pages = self._cache.grow(sequence, len(sequence.token_ids))
        assert has_pages, "a request started that does not fit"
        self.running[sequence] = self._prefilling[sequence] = None
        sequence.stats.started_at = sequence.stats.started_at or time.time()

    def _decoders(self) -> list[Sequence]:
        """The sequences that decode in this step, each with room for its token."""
        ready = [s for s in self.running if not s.in_flight and s not in self._prefilling]
        full = [s for s in ready if s.computed == len(s.pages) * PAGE_SIZE]
        for sequence in full:
            self._find_page(sequence)
        return [s for s in ready if s.computed < len(s.pages) * PAGE_SIZE] if full else ready

    def _find_page(self, sequence: Sequence) -> None:
        while sequence in self.running and not self._cache.grow(sequence, sequence.computed + 1):
            victim = min(reversed(self.running), key=_claim_to_stay)
            if victim.in_flight:
                return  # its pages are being written: try again when that step is over
            self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._queue.add_preempted(sequence)
        sequence.stats.retractions += 1
        self.retractions += 1

    def _add_prompts(self, step: Step, budget: int) -> None:
        """Half of the budget is kept for the oldest prompt. The rest goes to the most urgent."""
        prompts = self._prompts_to_compute()
        if not prompts:
            return
        self._odd_step = not self._odd_step  # so that even a budget of one token is shared
        oldest = prompts[0]
        kept = min(oldest.remaining, (budget + self._odd_step) // 2)
        budget -= kept
        for sequence in sorted(prompts, key=_urgency):
            if sequence is oldest:
                budget += kept
            if tokens := min(sequence.remaining, budget):
                step.add(sequence, tokens)
                step.prompt_tokens += tokens
                budget -= tokens

    def _prompts_to_compute(self) -> list[Sequence]:
        """Of the prompts that need the same page next, one computes it and the others wait."""
        leaders: dict[Hashable, Sequence] = {}
        for sequence in self._prefilling:
            if not sequence.in_flight:
                self._cache.reuse(sequence)
            page = self._cache.next_page(sequence)
            leaders[page] = min(leaders.get(page, sequence), sequence, key=_urgency)
        return [sequence for sequence in leaders.values() if not sequence.in_flight]

    def _add_drafts(self, step: Step, spare: int) -> None:
        for index in range(step.decodes):
            if spare <= 0:
                return
            sequence = step.sequences[index]
            length = len(sequence.token_ids)
            share = -(-spare // (step.decodes - index))
            limit = min(share, self.limits.draft_tokens, sequence.max_length - length - 1)
            if limit <= 0 or sequence.request.sampling.grammar:
                continue
            sequence.drafter = sequence.drafter or NgramDrafter(sequence.token_ids)
            draft = sequence.drafter.draft(limit)
            if draft and self._cache.grow(sequence, length + len(draft)):
                step.chunks[index].draft = draft
                spare -= len(draft)


def _urgency(sequence: Sequence) -> tuple[bool, int, int]:
    """Lower is more urgent: a prompt that is being computed, then by priority, then the shorter."""
    return not sequence.in_flight, -sequence.request.priority, sequence.remaining


def _claim_to_stay(sequence: Sequence) -> tuple[bool, int]:
    if sequence.stats.retractions >= MAX_YIELDS:
        return True, 0
    return False, sequence.request.priority
