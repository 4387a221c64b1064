"""Reading the fields of a request, with errors that name them."""

import math
import reprlib
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from treadle.errors import RequestError
from treadle.text.unicode import well_formed

T = TypeVar("T")


def shown(value: object) -> str:
    """A value as an error message may quote it: short and on one line."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "so large a number"
    return reprlib.repr(value)


class Fields:
    """Typed access to a mapping. A null is a missing key. `names` renames fields in errors."""

    def __init__(self, values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> None:
        self._values = values
        self._names = names or {}

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def name(self, key: str) -> str:
        return self._names.get(key, key)

    def error(self, key: str, problem: str, code: str | None = None) -> RequestError:
        return RequestError(f"{self.name(key)} {problem}", param=self.name(key), code=code)

    def must_be(self, key: str, expected: str) -> RequestError:
        value = self.get(key)
        found = "but is missing" if value is None else f"not {shown(value)}"
        return self.error(key, f"must be {expected}, {found}")

    def boolean(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if value is None:
            return default
        if not isinstance(value, bool):
            raise self.must_be(key, "true or false")
        return value

    def integer(self, key: str, default: T, low: int, high: int | None = None) -> int | T:
        value = self.get(key)
        if value is None:
            return default
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not _is_integer(value) or value < low or (high is not None and value > high):
            span = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise self.must_be(key, f"an integer {span}")
        return int(value)

    def number(
        self, key: str, default: float, low: float, high: float, *, above_low: bool = False
    ) -> float:
        value = self.get(key)
        if value is None:
            return default
        if not is_number_within(value, low, high) or (above_low and value == low):
            span = f"above {low:g} and at most" if above_low else f"from {low:g} to"
            raise self.must_be(key, f"a number {span} {high:g}")
        return float(value)

    def string(self, key: str, default: T, max_chars: float = math.inf) -> str | T:
        value = self.get(key)
        if value is None:
            return default
        if not isinstance(value, str):
            raise self.must_be(key, "a string")
        if len(value) > max_chars:
            raise self.error(key, f"has {len(value)} characters; the limit is {max_chars}")
        return well_formed(value)

    def strings(self, key: str, max_items: int, max_chars: int) -> list[str]:
        """One string or a list of them. Empty ones are left out."""
        value = self.get(key)
        items = [] if value is None else [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or not all(isinstance(i, str) for i in items):
            raise self.must_be(key, "a string or a list of strings")
        if len(items) > max_items or any(len(item) > max_chars for item in items):
            raise self.error(key, f"takes at most {max_items} strings of {max_chars} characters")
        return [well_formed(item) for item in items if item]

    def token_ids(self, key: str, vocab_size: int, max_items: float = math.inf) -> list[int]:
        ids = self.get(key)
        if ids is None:
            return []
        if not isinstance(ids, list | tuple | set):
            raise self.must_be(key, "a list of token ids")
        if len(ids) > max_items:
            raise self.error(key, f"has {len(ids)} token ids; the limit is {max_items}")
        # One check per type, not per id, so that a long list takes no Python loop.
        types = list(map(type, ids))
        for kind in set(types):
            if kind is bool or not issubclass(kind, Integral):
                raise self.bad_token_id(key, list(ids)[types.index(kind)], vocab_size)
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < vocab_size:
                raise self.bad_token_id(key, extreme, vocab_size)
        return list(map(int, ids))

    def bad_token_id(self, key: str, value: object, vocab_size: int) -> RequestError:
        return self.error(key, f"holds {shown(value)}; token ids are from 0 to {vocab_size - 1}")

    def mapping(self, key: str) -> dict[Any, Any]:
        value = self.get(key)
        if value is None:
            return {}
        if not isinstance(value, dict):
            raise self.must_be(key, "an object")
        return value


def is_nested(value: object) -> bool:
    """Whether it is a list of lists, going by its first item."""
    return isinstance(value, list) and any(isinstance(item, list) for item in value[:1])


def is_number_within(value: Any, low: float, high: float) -> bool:
    """False for NaN, too."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(low <= value <= high)


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
