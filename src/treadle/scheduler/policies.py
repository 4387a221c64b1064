"""What `--schedule-policy` chooses from. Of requests that tie otherwise, the top score starts."""

from collections.abc import Callable

from treadle.scheduler.radix_cache import RadixCache
from treadle.scheduler.sequence import Sequence

Score = Callable[[RadixCache, Sequence], float]


# Equal scores go by arrival, so a policy that has no others needs none.
POLICIES: dict[str, Score | None] = {"fcfs": None, "lpm": RadixCache.matched_pages}
