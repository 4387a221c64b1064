"""What a field's annotation allows, in a form that parsing, errors and OpenAPI all read.

`msgspec.inspect` would do this, but it refuses what these APIs need: a union of two kinds of
list, a `type` that has a default or several spellings, and the range of a seed.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from msgspec import Meta, Struct

T = TypeVar("T")


def _is_empty(value: Any) -> bool:
    return not (any(value) if isinstance(value, list) else value)


@dataclass(frozen=True)
class Refused:
    """Marks a field that is an error unless its value asks for nothing."""

    reason: str = "is not supported"
    is_neutral: Callable[[Any], bool] = _is_empty


def refused_unless(*neutral: object) -> Refused:
    reason = f"is not supported: leave it at {json.dumps(neutral[0])}"
    return Refused(reason, lambda value: value in neutral)


Unsupported = Annotated[Any, Refused()]
# Kept as the client wrote it, to be checked where the rest is known. The type is for the schema.
Deferred = Annotated[T, "deferred"]
# A list of these is not looked into until `token_ids` checks it against the vocabulary.
TokenId = Annotated[int, Meta(ge=0, title="token id")]

_NUMBERS = (int, float, Real)  # the last is for numpy's
_PYTHON_TYPES: dict[Any, tuple[type, ...]] = {
    int: _NUMBERS,
    float: _NUMBERS,
    list: (list, tuple),
    Literal: (str,),
    Any: (object,),
}


@dataclass(frozen=True, eq=False)
class Shape:
    kind: Any  # bool, int, float, str, list, dict, Literal, Union, Any or a struct
    parts: tuple["Shape", ...] = ()  # a union's options
    item: "Shape | None" = None  # a list's
    words: tuple[str, ...] = ()  # a literal's
    # In errors, its `description` is what the value must be, and its `title` what a list holds.
    meta: Meta = Meta()  # noqa: RUF009
    refusal: Refused | None = None
    is_deferred: bool = False

    @cached_property
    def is_struct(self) -> bool:
        return isinstance(self.kind, type) and issubclass(self.kind, Struct)

    @cached_property
    def python_types(self) -> tuple[type, ...]:
        """What a value must be an instance of. One string also passes for a list of strings."""
        if self.kind is Union:
            return tuple(kind for option in self.parts for kind in option.python_types)
        if self.item is TOKEN_ID:
            return (list, tuple, set)
        if self.item and self.item.kind is str:
            return (list, tuple, str)
        return (dict,) if self.is_struct else _PYTHON_TYPES.get(self.kind, (self.kind,))

    def takes(self, value: object) -> bool:
        return isinstance(value, self.python_types)

    @cached_property
    def expected(self) -> str:
        """The words after "must be"."""
        kind, meta = self.kind, self.meta
        if meta.description and not meta.pattern:
            return meta.description
        if kind is Union:
            return " or ".join(dict.fromkeys(option.expected for option in self.parts))
        if kind is Literal:
            return f"one of {', '.join(self.words)}"
        if kind is int:
            return f"an integer{_span(meta, '')}"
        if kind is float:
            return f"a number{_span(meta, 'g')}"
        if self.item is TOKEN_ID:
            return "a list of token ids"
        if self.item and self.item.kind is str:
            return "a string or a list of strings"
        if self.item:
            return "a list of objects" if dict in self.item.python_types else "a list"
        return {bool: "true or false", str: "a string"}.get(kind, "an object")


def _span(meta: Meta, style: str) -> str:
    if meta.ge is not None and meta.le is not None:
        return f" from {meta.ge:{style}} to {meta.le:{style}}"
    bounds = {"above": meta.gt, "at least": meta.ge, "below": meta.lt, "at most": meta.le}
    span = " and ".join(f"{words} {at:{style}}" for words, at in bounds.items() if at is not None)
    return f" of {span}" if span.startswith("at") else f" {span}".rstrip()


@cache
def shape_of(annotation: Any) -> Shape:
    """`None` is left out of unions, since a null is a missing key."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        shape = shape_of(args[0])
        for mark in args[1:]:
            if isinstance(mark, Meta):
                shape = replace(shape, meta=mark)
            elif isinstance(mark, Refused):
                shape = replace(shape, refusal=mark)
            else:
                shape = replace(shape, is_deferred=True)
        return shape
    if origin in (Union, UnionType):
        options = tuple(shape_of(arg) for arg in args if arg is not NoneType)
        return Shape(Union, options) if len(options) > 1 else options[0]
    if origin is Literal:
        return Shape(Literal, words=args)
    return Shape(list, item=shape_of(args[0])) if origin is list else Shape(origin or annotation)


TOKEN_ID = shape_of(TokenId)
