"""A bounded folder of packed weights, which processes map and so share.

A file holds one rank's matrices end to end, and then a seal made of its key and their checksum.
It is written under another name and never changed. Locks say what is in use: a writer holds an
exclusive one, and each process that has mapped the file a shared one.
"""

import errno
import fcntl
import hashlib
import logging
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from treadle.backends.cpu import _native
from treadle.units import MIB, format_bytes

logger = logging.getLogger(__name__)

VERSION = 1
_OURS = re.compile(r"v\d+-[0-9a-f]{32}\.(weights|part)")  # nothing else is ever deleted
_SEAL_BYTES = 32
_HUGE_PAGE = 2 * MIB
_STALLED_SECONDS = 60


@dataclass(frozen=True)
class WeightCache:
    folder: Path
    most_bytes: int
    may_write: bool = True

    def get(
        self, cpu: _native.Cpu, key: str, size: int, pack: Callable[[], Iterable[memoryview]]
    ) -> memoryview | None:
        """The `size` bytes that `pack` gives, mapped. None if they cannot be kept."""
        path = self.folder / f"v{VERSION}-{key}.weights"
        try:
            verb = "found packed in"
            while not (weights := _read(cpu, path, size)):
                if not self.may_write:
                    return None
                if weights := self._write(cpu, path, size, pack):
                    verb = "packed now and kept in"
                    break
        except OSError as error:
            logger.warning(
                "%s of packed weights cannot be kept in %s (%s), so each start packs them again: "
                "see --weight-cache-dir",
                *(format_bytes(size), self.folder, error.strerror),
            )
            return None
        logger.info("Weights: %s, %s %s", format_bytes(size), verb, path)
        return weights

    def _write(
        self, cpu: _native.Cpu, path: Path, size: int, pack: Callable[[], Iterable[memoryview]]
    ) -> memoryview | None:
        """None means that another process was at it, so look again."""
        self.folder.mkdir(parents=True, exist_ok=True)
        part = path.with_suffix(".part")
        with os.fdopen(os.open(part, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            if not _claim(file, part):
                return None
            try:
                if path.exists():
                    return None
                file.truncate(size + _SEAL_BYTES)  # so that other writers count it
                self._make_room(size)
                _write_in_huge_pages(file, pack())
                weights = _map(file, size)
                file.write(_seal(cpu, path, weights))
                file.flush()  # no fsync: the seal tells what a crash has lost
                fcntl.flock(file, fcntl.LOCK_SH)
                part.replace(path)
                return weights
            finally:
                if _is_named(file, part):
                    part.unlink()

    def _make_room(self, size: int) -> None:
        """Delete what has gone unused for longest, but only if that makes enough room."""
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    files.append((path.stat(), path))
        files.sort(key=lambda it: (it[1].suffix != ".part", it[0].st_mtime_ns))
        over_bound = sum(stat.st_size for stat, _ in files) - self.most_bytes
        over_disk = 2 * size - shutil.disk_usage(self.folder).free  # never fill a disk
        excess, unwanted = max(over_bound, over_disk), []
        for stat, path in files:
            if (excess > 0 or path.suffix == ".part") and _is_idle(path):
                unwanted.append(path)
                excess -= stat.st_size
        if excess > 0:
            limit = "--weight-cache-gb" if over_bound > over_disk else "half of the free space"
            raise OSError(errno.ENOSPC, f"they would exceed {limit}")
        for path in unwanted:
            path.unlink(missing_ok=True)


def _read(cpu: _native.Cpu, path: Path, size: int) -> memoryview | None:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    with file:
        fcntl.flock(file, fcntl.LOCK_SH)  # the mapping keeps it
        if os.fstat(file.fileno()).st_size == size + _SEAL_BYTES:
            weights = _map(file, size)
            if os.pread(file.fileno(), _SEAL_BYTES, size) == _seal(cpu, path, weights):
                with suppress(OSError):  # a read-only folder is still read
                    os.utime(path)
                return weights
        logger.warning("%s is damaged, so the weights are packed again", path)
        if _is_named(file, path):
            path.unlink(missing_ok=True)
    return None


def _map(file: BinaryIO, size: int) -> memoryview:
    mapped = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
    with suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapped)


def _seal(cpu: _native.Cpu, path: Path, weights: memoryview) -> bytes:
    return hashlib.sha256(f"{path.name} {_native.checksum(cpu, weights)}".encode()).digest()


def _write_in_huge_pages(file: BinaryIO, pieces: Iterable[memoryview]) -> None:
    """The page cache takes a huge page only for a write that covers all of it."""
    page = bytearray()
    for piece in pieces:
        head = min(-len(page) % _HUGE_PAGE, len(piece))
        tail = len(piece) - (len(piece) - head) % _HUGE_PAGE
        page += piece[:head]
        if len(page) % _HUGE_PAGE == 0:
            file.writelines([page, piece[head:tail]])
            page = bytearray(piece[tail:])
    file.write(page)
    file.flush()


def _claim(file: BinaryIO, part: Path) -> bool:
    """Become this file's one writer, or else wait a moment for the one that it has."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if time.time() - os.fstat(file.fileno()).st_mtime > _STALLED_SECONDS:
            raise OSError(errno.EBUSY, "another process has stalled in writing them") from None
        time.sleep(0.02)
        return False
    return _is_named(file, part)


def _is_idle(path: Path) -> bool:
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _is_named(file: BinaryIO, path: Path) -> bool:
    """Whether no one has renamed, replaced or deleted it since it was opened."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
