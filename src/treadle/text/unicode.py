"""Text that can be encoded."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Replace halves of surrogate pairs, which clients make by cutting strings, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
