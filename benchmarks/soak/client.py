"""What the soak's clients share, whatever they speak."""

import random
import time
from collections import Counter
from contextlib import AbstractContextManager
from typing import ClassVar

from benchmarks.soak.traffic import Case, Json
from tests.servers import Server

Essence = dict[int, Json]


class Client:
    """One user after another. Each of `MANNERS` is a method, which takes a new connection."""

    MANNERS: ClassVar[dict[str, int]]  # with their weights
    FAILURES: ClassVar[tuple[type[Exception], ...]]
    SERVER_FLAGS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, server: Server, alone: list[tuple[Case, Essence]], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self._server = server
        self._alone = alone
        self._rng = random.Random(seed)

    @classmethod
    def run_alone(cls, server: Server, count: int, seed: int) -> list[tuple[Case, Essence]]:
        """Make the cases, and run each on an idle server with an empty cache."""
        raise NotImplementedError

    def connect(self) -> AbstractContextManager:
        raise NotImplementedError

    def run(self, deadline: float, pause: float) -> None:
        while time.monotonic() < deadline and len(self.problems) < 10:
            [manner] = self._rng.choices(list(self.MANNERS), list(self.MANNERS.values()))
            self._case, self._expected = self._rng.choice(self._alone)
            self.counts[manner] += 1
            try:
                with self.connect() as link:
                    getattr(self, manner)(link)
            except (*self.FAILURES, ValueError, LookupError) as error:
                self.problems.append(f"{manner} {self._case.path}: {error!r:.600}")
            time.sleep(self._rng.uniform(0, 2 * pause))

    def _new_name(self) -> str:
        """Names that never repeat show whatever is kept by name."""
        return f"{self._rng.getrandbits(64):x}"

    def _compare(self, found: Essence) -> None:
        if found != self._expected:
            raise ValueError(f"alone it gave {self._expected!r:.250}, and now {found!r:.250}")
