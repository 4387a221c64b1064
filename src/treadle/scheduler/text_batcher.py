"""Steps for a model that reads each text in one pass, and keeps nothing of it."""

import time

from treadle.messages import Finish
from treadle.runner.interface import Chunk, ChunkResult
from treadle.scheduler.batcher import Batcher, Step
from treadle.scheduler.sequence import Sequence


class TextBatcher(Batcher):
    """A text starts as it enters a step, so one that arrives waits only for the step in flight."""

    _is_held = False

    def admit(self, *, preempted_only: bool = False) -> None:
        self._is_held = preempted_only

    def plan(self) -> Step:
        step, queue = Step(), self._queue
        while queue and not self._is_held and len(self.running) < self.limits.requests:
            # An overdue text starts a step, so that overtaking it within one costs nothing.
            sequence = (None if step.chunks else queue.overdue()) or queue.first()
            if step.chunks and not self._may_join(step, sequence):
                break
            queue.take(sequence)
            self.starts += 1
            self.running[sequence] = None
            sequence.stats.started_at = time.time()
            self._add(step, sequence, sequence.prompt_length)
            step.prompt_tokens += sequence.prompt_length
        return step

    def complete(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> Finish | None:
        return sequence.advance(chunk.end, result)

    def _may_join(self, step: Step, sequence: Sequence) -> bool:
        """A small call's step is not filled up with the bulk of a large one."""
        first = step.sequences[0]
        is_bulk = sequence.level > 0 == first.level and sequence.call != first.call
        fits = step.prompt_tokens + sequence.prompt_length <= self.limits.prompt_tokens
        return fits and not is_bulk
