"""The file of `treadle embed --output`. It may be far larger than memory."""

import os
from array import array
from collections.abc import Iterator
from typing import Any

import msgspec

from treadle.cli.prompt_files import Job, digest_of, json_line
from treadle.cli.result_file import ResultFile
from treadle.errors import ConfigError

VERSION = 1
_LINE_START = b'{"line":'


class _Stored(msgspec.Struct):
    """What `--resume` reads of a line. The vector is only skimmed."""

    line: int
    version: int = 0
    settings: str = ""
    input: Any = None
    error: str | None = None


def vector_line(job: Job, settings: str, outcome: dict[str, Any], *, as_ascii: bool) -> str:
    head = {"line": job.line, "version": VERSION, "settings": settings, "input": job.record}
    if "error" in outcome:
        return json_line(head | outcome, as_ascii=as_ascii)
    # msgspec writes floats many times faster, but not all that a record may hold.
    return (
        f"{json_line(head, as_ascii=as_ascii)[:-2]}, {msgspec.json.encode(outcome)[1:].decode()}\n"
    )


class VectorFile(ResultFile):
    """New results go to its end. After `--resume`, `finish` puts it in the input's order."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._starts: dict[str, int] = {}  # of the earlier results, by their input's digest
        self._numbers = array("q")  # of each line in the file, its line of the input
        self._all_starts = array("q")
        self._size = 0
        self._wanted = array("q")  # pairs of a line of the input and where its result starts

    def read_earlier(self, settings: str) -> None:
        with self._writing(), self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    break  # it was being written
                stored = self._read(line, number, settings)
                if stored and not stored.error:
                    self._starts[digest_of(stored.input)] = self._size
                self._numbers.append(stored.line if stored else 0)
                self._all_starts.append(self._size)
                self._size += len(line)

    def drop_torn_line(self) -> None:
        with self._writing():
            os.truncate(self._path, self._size)

    def earlier_start(self, job: Job) -> int | None:
        return self._starts.get(digest_of(job.record)) if self._starts and not job.error else None

    def place(self, job: Job, result: int | str) -> None:
        """Note the next job's result: where an earlier one starts, or the line just written."""
        self._wanted.extend((job.line, result if isinstance(result, int) else self._size))
        if isinstance(result, str):
            self._numbers.append(job.line)
            self._all_starts.append(self._size)
            self._size += len(result.encode())

    def finish(self) -> None:
        numbers, starts = self._wanted[::2], self._wanted[1::2]
        if (numbers, starts) != (self._numbers, self._all_starts):
            others = len(set(self._starts.values()).difference(starts))
            self._rewrite(self._lines(zip(numbers, starts, strict=True)), others)

    def _lines(self, places: Iterator[tuple[int, int]]) -> Iterator[str]:
        with self._path.open("rb") as file:
            for number, start in places:
                file.seek(start)
                record = msgspec.json.decode(file.readline(), type=dict[str, msgspec.Raw])
                yield f"{msgspec.json.encode(record | {'line': number}).decode()}\n"

    def _read(self, line: bytes, number: int, settings: str) -> _Stored | None:
        if line in (b"\n", b"\r\n"):
            return None
        where = f"line {number} of {self.name}"
        try:
            stored = msgspec.json.decode(line, type=_Stored)
        except ValueError:
            stored = _Stored(0)
        if stored.version != VERSION:
            what = f"has format {stored.version}" if stored.version else "is no result of embed"
            raise ConfigError(f"--resume reads format {VERSION}, but {where} {what}")
        if stored.settings != settings:
            raise ConfigError(
                f"{where} is from another model or other settings, whose vectors do not compare: "
                "use the same flags, or drop --resume"
            )
        return stored
