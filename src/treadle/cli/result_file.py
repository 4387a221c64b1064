"""The file of `treadle generate --output`. Whenever the process dies, no result in it is lost."""

import fcntl
import os
import shutil
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, groupby
from pathlib import Path
from typing import Any, Self, TextIO

from treadle.args.user_files import is_decoded, read_lines, user_path
from treadle.cli.batch_lines import ID_PREFIX
from treadle.cli.prompt_files import Job, digest_of, json_line, parse_json
from treadle.errors import ConfigError, TreadleError

Record = dict[str, Any]


class ResultFile:
    """Opened before the model loads, to fail early, and changed only once it has loaded."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self.file: TextIO = user_path(name).open("a", encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {name}: {error.strerror}") from None
        self._path = user_path(name).resolve()
        self.is_regular = self._path.is_file()  # not a pipe or a terminal
        if self.is_regular:
            self._lock(self.file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # each result was flushed, so a full disk is reported already
            self.file.close()

    def start_afresh(self) -> None:
        if self.is_regular and self._path.stat().st_size:
            with self._writing():
                self._keep_aside("the earlier results (--resume would go on from them)")
                self.file.truncate(0)

    def finished(self, jobs: list[Job]) -> tuple[dict[int, list[Record]], int]:
        """Each job's results by its line, and how many other lines the file holds.

        A result is matched by its input, so lines of the input may have moved, come or gone.
        """
        lines = [line for line in read_lines(str(self._path)) if line.strip()]
        records = [_record(line) for line in lines]
        if records and not records[-1]:  # it was being written
            records.pop()
        waiting: defaultdict[str, deque[list[Record]]] = defaultdict(deque)
        for (digest, _), run in groupby(records, lambda it: (_digest(it), it.get("line"))):
            group = list(run)
            if digest and group[0].get("replies", len(group)) == len(group):
                waiting[digest].append(group)
        found = {}
        for job in jobs:
            if not job.error and (groups := waiting[digest_of(job.record)]):
                place = {} if job.is_batch_line else {"line": job.line}
                found[job.line] = [record | place for record in groups.popleft()]
        failures = sum(bool(record.get("error")) for record in records)
        return found, len(records) - failures - sum(map(len, found.values()))

    def keep_only(self, results: dict[int, list[Record]], others: int) -> None:
        """Leave these results, in the input's order."""
        self._rewrite((json_line(it) for line in sorted(results) for it in results[line]), others)

    def reorder(self, line_numbers: list[int]) -> None:
        """Sort its lines, given the input line of each."""
        if line_numbers != sorted(line_numbers):
            lines = (f"{line}\n" for line in read_lines(str(self._path)))
            pairs = sorted(zip(line_numbers, lines, strict=False), key=lambda pair: pair[0])
            self._rewrite(line for _, line in pairs)

    def _rewrite(self, lines: Iterator[str], others: int = 0) -> None:
        with self._writing():
            if others:
                self._keep_aside(f"{others} earlier results that fit no line of the input")
            handle, temporary = tempfile.mkstemp(dir=self._path.parent, prefix=".treadle-")
            try:
                old, self.file = self.file, os.fdopen(handle, "a", encoding="utf-8")
                with old:
                    self._lock(self.file)
                    self.file.writelines(lines)
                    self.file.flush()
                    os.fsync(handle)
                    shutil.copymode(self._path, temporary)
                    Path(temporary).replace(self._path)
            finally:
                Path(temporary).unlink(missing_ok=True)

    def _keep_aside(self, what: str) -> None:
        """By a copy, so that links to the file and its readers stay with the new results."""
        names = (Path(f"{self._path}.{number}") for number in count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        shutil.copy2(self._path, aside)
        print(f"note: {aside} keeps {what}", file=sys.stderr)

    def _lock(self, file: TextIO) -> None:
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise ConfigError(f"another run is writing {self.name}") from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TreadleError(f"cannot keep the results in {self.name}: {error}") from None


def _record(line: str) -> Record:
    """Empty if the line holds no JSON object."""
    with suppress(ValueError):
        if is_decoded(line) and isinstance(record := parse_json(line), dict):
            return record
    return {}


def _digest(record: Record) -> str | None:
    """That of the input which it answers. A failure answers none, and is tried again."""
    if record.get("error"):
        return None
    if "response" in record:
        return str(record.get("id")).removeprefix(ID_PREFIX)
    return digest_of(record["input"]) if {"input", "text"} <= record.keys() else None
