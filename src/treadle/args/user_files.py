"""Reading text files as editors, shells and spreadsheets save them."""

import codecs
import os
import sys
from pathlib import Path

from treadle.errors import ConfigError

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
    """The lines of a file, or of standard input for "-". Check each with `is_decoded`."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else user_path(path).read_bytes()
        encoding = next(
            (name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8"
        )
        text = data.decode(encoding, errors="surrogateescape")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a").split("\n")
    return [line.removeprefix("\ufeff") for line in lines]  # joined files have several marks


def is_decoded(line: str) -> bool:
    return _UNDECODED.isdisjoint(line)
