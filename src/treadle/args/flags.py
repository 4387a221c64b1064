"""Dataclass fields seen as flags: their names, and the checks on their values."""

import dataclasses
import json
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal

import msgspec

from treadle.errors import ConfigError

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "text"}
_NUMBERS = {int: numbers.Integral, float: numbers.Real}  # numpy's too
_LARGEST_INTEGER = 2**63 - 1  # what fits a message between processes


def flag(default: Any, help: str, **metadata: Any) -> Any:
    """A dataclass field. `metadata` takes the attributes of `Flag` from `group` on."""
    metadata["help"] = help
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Flag:
    """One field of `ServerArgs` or of a subclass."""

    field: str
    type: Any  # without the None of an optional field
    optional: bool
    default: Any  # `dataclasses.MISSING` if the field is required
    help: str = ""
    group: str = "plug-in"
    aliases: Sequence[str] = ()
    metavar: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    positive: bool = False
    needs: Sequence[str] = ()  # fields without which this one would do nothing
    hint: str = ""  # for someone who gives a value of another kind
    env: str | None = None  # the variable that is read if the field is None
    secret: bool = False
    is_json: bool = False  # an object whose values have the types that they are written in

    @property
    def name(self) -> str:
        return dashed(self.field)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]

    @property
    def is_list(self) -> bool:
        return (typing.get_origin(self.type) or self.type) in (list, tuple, set, Sequence)

    @property
    def choices(self) -> tuple[Any, ...]:
        if isinstance(self.type, type) and issubclass(self.type, Enum):
            return tuple(member.value for member in self.type)
        return typing.get_args(self.type) if typing.get_origin(self.type) is Literal else ()

    def parse(self, written: Any) -> Any:
        """Give its type to a value that was written as text, in a shell or in a file."""
        try:
            return self.check(_from_text(written, self.type))
        except ConfigError:
            raise
        except (TypeError, ValueError):
            raise self._wrong_kind(written) from None

    def check(self, value: Any) -> Any:
        """Return the value in its usual form, or raise `ConfigError`."""
        if value is None and self.optional:
            return None
        try:
            value = self._typed(value)
        except (OverflowError, ValueError):
            raise self._wrong_kind(value) from None
        if type(value) in (int, float):
            self._check_range(value)
        return value

    def _typed(self, value: Any) -> Any:
        for choice in self.choices:
            if str(choice).lower() == str(value).lower():
                value = choice
        if self.type is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif not isinstance(value, bool) and isinstance(value, _NUMBERS.get(self.type, ())):
            value = self.type(value)
        try:
            return msgspec.convert(value, self.type, dec_hook=_construct)
        except TypeError:
            return value  # a plug-in's annotation that cannot be checked

    def _check_range(self, value: float) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            raise self._refusal("must be a finite number", value)
        if self.positive and value <= 0:
            raise self._refusal("must be above 0", value)
        if self.minimum is not None and value < self.minimum:
            raise self._refusal(f"must be at least {self.minimum}", value)
        maximum = _LARGEST_INTEGER if self.maximum is None else self.maximum
        if value > maximum:
            raise self._refusal(f"must be at most {maximum}", value)

    def _expected(self) -> str:
        if self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        if self.is_json:
            return "a JSON object"
        name = self.type.__name__ if isinstance(self.type, type) else self.type
        return _TYPE_NAMES.get(self.type, f"of type {name}")

    def _wrong_kind(self, value: object) -> ConfigError:
        error = self._refusal(f"must be {self._expected()}", value)
        return ConfigError(f"{error}; {self.hint}") if self.hint else error

    def _refusal(self, problem: str, value: object) -> ConfigError:
        return ConfigError(f"{self.name} {problem}" + ("" if self.secret else f", not {value!r}"))


def flags_of(cls: type) -> list[Flag]:
    """The flags of a dataclass, in the order of its fields."""
    for owner in cls.__mro__:
        if vars(owner).get("__annotations__") and "__dataclass_fields__" not in vars(owner):
            raise ConfigError(f"{owner.__name__} needs @dataclass for its fields to count")
    return [_flag_from(cls, field) for field in dataclasses.fields(cls) if field.init]


def _flag_from(cls: type, field: dataclasses.Field[Any]) -> Flag:
    annotation = _evaluated(cls, field)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    kinds = tuple(member for member in members if member is not types.NoneType)
    default = field.default_factory() if callable(field.default_factory) else field.default
    if type(default) is type(dataclasses.MISSING):  # a class from another process has a copy of it
        default = dataclasses.MISSING
    # A subclass that only changes a default keeps the help, the aliases and the checks.
    metadata: dict[str, Any] = {}
    for owner in reversed(cls.__mro__):
        if declared := vars(owner).get("__dataclass_fields__", {}).get(field.name):
            metadata |= declared.metadata
    known = {key: value for key, value in metadata.items() if key in Flag.__dataclass_fields__}
    known["secret"] = known.get("secret") or not field.repr
    kind = typing.Union[kinds]  # type: ignore[valid-type]  # noqa: UP007
    return Flag(field.name, kind, len(kinds) < len(members) or default is None, default, **known)


def _evaluated(cls: type, field: dataclasses.Field[Any]) -> Any:
    """The field's type, also under `from __future__ import annotations`."""
    if not isinstance(field.type, str):
        return field.type
    owner = next(c for c in cls.__mro__ if field.name in vars(c).get("__annotations__", {}))
    scope = vars(typing) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(holder, scope)[field.name]
    except NameError:  # a name that exists only for type checkers, or in another process
        return Any


def _from_text(written: Any, kind: Any) -> Any:
    container = typing.get_origin(kind) or kind
    if container in (list, tuple, set, Sequence):
        items = written if isinstance(written, list) else [written]
        return [_from_text(item, (*typing.get_args(kind), str)[0]) for item in items]
    if container in (dict, Mapping):
        mapping = json.loads(written) if isinstance(written, str) else written
        return msgspec.convert(mapping, kind, strict=False)
    if not isinstance(written, str):
        return written
    if kind is bool:
        return _TRUTH.get(written.strip().lower(), written)
    return kind(written) if kind in (int, float) else written


def _construct(kind: type, value: object) -> object:
    """Build a type that msgspec does not know, such as `Path`, from its text."""
    return kind(value) if isinstance(value, str) and not isinstance(value, kind) else value
