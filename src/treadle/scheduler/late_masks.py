"""The requests whose grammars have not kept up with the steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from treadle.messages import Grammar
from treadle.scheduler.sequence import Sequence
from treadle.scheduler.waiting_queue import WaitingQueue

PATIENCE = 8  # turns; in a large batch, even quick masks often miss a step or two


class LateMasks:
    """The sequences that await their next mask, running or preempted.

    An overdue one gives its slot to a request that needs it. More requests of its grammar would
    only hold slots too, so those step out of the queue meanwhile.
    """

    def __init__(self, queue: WaitingQueue) -> None:
        self.overdue: dict[Sequence, None] = {}  # the last is likely to wait longest
        self._queue = queue
        self._turn = 0
        self._recent: dict[Sequence, int] = {}  # the others, with the turn since which they wait
        self._counts: Counter[Grammar | None] = Counter()  # of the overdue
        self._aside: defaultdict[Grammar | None, dict[Sequence, None]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self._recent) + len(self.overdue)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._recent or sequence in self.overdue

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self.overdue, self._recent)

    def add(self, sequence: Sequence) -> None:
        self._recent[sequence] = self._turn

    def tick(self) -> bool:
        """Count a turn. Return whether any sequence has become overdue."""
        self._turn += 1
        due = [s for s, since in self._recent.items() if self._turn - since > PATIENCE]
        for sequence in due:
            del self._recent[sequence]
            self.overdue[sequence] = None
            self._counts[sequence.request.sampling.grammar] += 1
        return bool(due)

    def set_aside(self, sequence: Sequence) -> bool:
        """Take a sequence out of the queue if its grammar is overdue for others."""
        if is_slow := (grammar := sequence.request.sampling.grammar) in self._counts:
            self._queue.discard(sequence)
            self._aside[grammar][sequence] = None
        return is_slow

    def count_set_aside(self) -> int:
        return sum(map(len, self._aside.values()))

    def discard(self, sequence: Sequence) -> None:
        grammar = sequence.request.sampling.grammar
        self._recent.pop(sequence, None)
        self._aside.get(grammar, {}).pop(sequence, None)
        if sequence not in self.overdue:
            return
        del self.overdue[sequence]
        self._counts[grammar] -= 1
        if not self._counts[grammar]:
            del self._counts[grammar]
            for other in self._aside.pop(grammar, {}):
                (self._queue.add_preempted if other.stats.retractions else self._queue.add)(other)
