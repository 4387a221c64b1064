"""What a GGUF file says of itself. Every model's start imports this, so it imports little."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from treadle.checkpoint.json_file import read_json
from treadle.errors import ModelError

T = TypeVar("T")
STORED_HEADER = "gguf_header.json"


class Part(NamedTuple):
    """One file of a model, on disk or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytes]  # takes a start and a size


class TensorInfo(NamedTuple):
    part: int
    offset: int  # from the start of that file
    dtype: str
    shape: tuple[int, ...]  # rows first, unlike in the file
    size: int


@dataclass(frozen=True)
class Header:
    """The first part's keys, and the tensors of all parts."""

    files: list[str]
    values: dict[str, Any]
    tensors: dict[str, TensorInfo]
    rope_tables: dict[str, list[float]]  # the values of the tensors that are really settings

    @classmethod
    def stored_in(cls, folder: Path) -> Self | None:
        stored = read_json(folder / STORED_HEADER, optional=True)
        return msgspec.convert(stored, cls) if stored else None

    def without_tokenizer(self) -> dict[str, Any]:
        """What `stored_in` reads."""
        kept = {k: v for k, v in self.values.items() if not k.startswith("tokenizer.")}
        return vars(self) | {"values": kept}

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.files[0]} {problem}")

    def size(self, key: str, default: int | None = None) -> int:
        """One of the architecture's own keys."""
        if (value := self.get(f"{self.architecture}.{key}", int, default)) < 1:
            raise self.error(f"is damaged: {self.architecture}.{key} is {value}")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key, default)
        if value is None:
            raise self.error(f"has no {key}")
        if kind in (float, bool) and type(value) is int:
            value = (float if kind is float else bool)(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.error(f"has {value!r:.40} for {key}, where one {kind.__name__} is needed")
        return value

    def list_of(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.get(key, list)
        if not values or type(values[0]) is not kind or length not in (None, len(values)):
            raise self.error(f"is damaged: {key} has the wrong type or length")
        return values


class VocabularyError(ModelError):
    """A file's tokenizer was refused. Its header may show a more basic reason."""

    def __init__(self, message: str, header: Header) -> None:
        super().__init__(message)
        self.header = header
