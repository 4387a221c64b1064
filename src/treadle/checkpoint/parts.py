"""The files of a model's weights, which need not be here yet for their headers to be read."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self


class Part(NamedTuple):
    """One file of a model, on disk or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytes]  # takes a start and a size

    @classmethod
    def local(cls, path: Path) -> Self:
        def read(start: int, size: int) -> bytes:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(size)

        return cls(str(path), path.stat().st_size, read)
