"""The files of a model's weights, which need not be here yet for their headers to be read."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from treadle.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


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

    def refuse_lfs_pointer(self) -> None:
        if self.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{self.name} only points to the real file: run `git lfs pull`")
