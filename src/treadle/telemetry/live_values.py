"""The figures that plug-ins report in `/server_info` and `/metrics`."""

import logging
from collections.abc import Callable, Iterable

from msgspec import msgpack

from treadle.messages import LiveValue

logger = logging.getLogger(__name__)


def read_live_values(hook: Callable[[], Iterable[LiveValue]]) -> list[LiveValue]:
    """A hook that fails loses its own values, and harms neither its process nor the scrape."""
    try:
        return msgpack.decode(msgpack.encode(list(hook())), type=list[LiveValue])
    except Exception:
        logger.exception("Leaving out the values of %s", hook.__qualname__)
        return []


def summed(values: Iterable[LiveValue]) -> list[LiveValue]:
    """One value for each name and set of labels, however many processes report it."""
    totals: dict[object, LiveValue] = {}
    for one in values:
        key = one.name, frozenset(one.labels.items())
        totals.setdefault(key, LiveValue(one.name, 0, one.labels)).value += one.value
    return list(totals.values())
