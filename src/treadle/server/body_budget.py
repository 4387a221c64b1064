"""How many large request bodies a worker holds at once. No plan can count them beforehand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.errors import UnavailableError
from treadle.system import available_memory

_UNIT_BYTES = 2**18  # a smaller body is not counted
_EXPANSION = 32  # of a body, once it is parsed and tokenized


class BodyBudget:
    """One large body is always let in. Further ones must fit in the memory that is free."""

    def __init__(self, workers: int) -> None:
        self._bytes_per_unit = _UNIT_BYTES * _EXPANSION * workers
        self._units = 0

    @contextmanager
    def claim(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes how many bytes of one body have come, and may refuse it."""
        own = 0

        def grow_to(size: int) -> None:
            nonlocal own
            if (units := size // _UNIT_BYTES) == own:
                return
            others = self._units - own
            if others and (others + units) * self._bytes_per_unit > available_memory():
                self._units, own = others, 0  # at once, so that the others are not refused too
                raise UnavailableError("too many large requests are open for the free memory")
            self._units, own = others + units, units

        try:
            yield grow_to
        finally:
            self._units -= own
