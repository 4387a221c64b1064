"""What `--schedule-policy` chooses from. Of requests that tie otherwise, the top score starts."""

from collections.abc import Callable

from treadle.scheduler.radix_cache import RadixCache
from treadle.scheduler.sequence import Sequence

Score = Callable[[RadixCache, Sequence], float]


def _cached_tokens(cache: RadixCache, sequence: Sequence) -> float:
    return len(sequence.token_ids) - cache.uncached_tokens(sequence)


# Equal scores go by arrival, so a policy that has no others needs none.
POLICIES: dict[str, Score | None] = {"fcfs": None, "lpm": _cached_tokens}
