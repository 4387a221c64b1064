"""Text that arrives in pieces may end in the middle of a stop string or a marker."""

from collections.abc import Iterable


def start_of_partial(text: str, start: int, markers: Iterable[str]) -> int:
    """Where, from `start` on, the longest tail begins that could still become a marker."""
    cut = len(text)
    for marker in markers:
        at = text.find(marker[0], max(start, len(text) - len(marker) + 1), cut)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, cut)
        cut = at if at >= 0 else cut
    return cut
