"""Reading text files as editors, shells and spreadsheets save them."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from treadle.errors import ConfigError

_BLOCK_BYTES = 2**20
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's mark, with which it starts
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A line holds this if a part of it was not UTF-8. NUL is the sign of UTF-16 without a mark.
_UNDECODED = frozenset(map(chr, (0, *range(0xDC80, 0xDD00))))


def user_path(written: str) -> Path:
    """With `~` expanded. As in a shell, an unknown `~user` is a plain name."""
    return Path(os.path.expanduser(written))  # noqa: PTH111


def read_lines(path: str) -> list[str]:
    return list(iter_lines(path))


def iter_lines(path: str) -> Iterator[str]:
    """The lines of a file, or of standard input for "-". Check each with `is_decoded`."""
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else user_path(path).open("rb") as file:
            for line in _lines(file):
                yield line.removeprefix("\ufeff")  # joined files have several marks
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def _lines(file: BinaryIO) -> Iterator[str]:
    """Not by `splitlines`, which also splits at characters that JSON strings may hold."""
    data, rest = file.read(_BLOCK_BYTES), ""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    bytes_decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(bytes_decoder, translate=True)
    while data:
        *whole, rest = (rest + decoder.decode(data)).split("\n")
        yield from whole
        data = file.read(_BLOCK_BYTES) if len(data) == _BLOCK_BYTES else b""
    yield from (rest + decoder.decode(b"", final=True)).removesuffix("\x1a").split("\n")


def is_decoded(line: str) -> bool:
    return _UNDECODED.isdisjoint(line)
