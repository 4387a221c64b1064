"""The standard workloads, and prompts for them that no server has seen before."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pydoc_data.topics import topics

Prompt = list[int] | str
_CORPUS_WORDS = 20_000
_RANDOM_START = 3


@dataclass(frozen=True)
class Workload:
    """Requests of one shape. All are greedy and ignore EOS, so every server does the same work."""

    name: str
    streams: int  # requests in flight at once
    requests: int
    shared_tokens: int  # a prefix that all prompts have in common
    prompt_tokens: int  # each prompt's own, after that prefix
    output_tokens: int
    rate: float | None = None  # Poisson arrivals per second; None: all are there at the start


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", 1, 1, 0, 64, 128),
        Workload("prefill", 1, 1, 0, 1024, 1),
        Workload("batch", 16, 32, 0, 128, 64),
        Workload("prefix", 16, 32, 768, 32, 32),
    )
}
WARM_UP = Workload("warm-up", 2, 2, 0, 16, 4)


def corpus_text() -> str:
    """English that every Python installation has: its own language reference."""
    words = " ".join(topics[key] for key in sorted(topics)).split()
    return " ".join(words[:_CORPUS_WORDS])


class PromptSource:
    """Cuts prompts from the corpus: from its token ids, or without them from its words."""

    def __init__(self, token_ids: Sequence[int] | None, seed: int | None = None) -> None:
        self._token_ids = token_ids
        self._words = corpus_text().split()
        self._random = random.Random(seed)

    def prompts(self, workload: Workload) -> list[Prompt]:
        shared = self._positions(workload.shared_tokens)
        return [
            self._prompt(shared + self._positions(workload.prompt_tokens))
            for _ in range(workload.requests)
        ]

    def arrivals(self, workload: Workload) -> list[float]:
        """Each request's time of arrival, in seconds from the start."""
        if not workload.rate:
            return [0.0] * workload.requests
        gaps = (self._random.expovariate(workload.rate) for _ in range(workload.requests - 1))
        return list(accumulate(gaps, initial=0.0))

    def _positions(self, count: int) -> list[int]:
        # A random start keeps the server's prefix cache cold, even from one run to the next.
        size = len(self._token_ids or self._words)
        *scattered, start = (self._random.randrange(size) for _ in range(_RANDOM_START + 1))
        return [*scattered, *((start + offset) % size for offset in range(count))][:count]

    def _prompt(self, positions: list[int]) -> Prompt:
        if self._token_ids:
            return [self._token_ids[position] for position in positions]
        return " ".join(self._words[position] for position in positions)
