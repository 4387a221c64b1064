"""Reading the keys and the list of tensors at the start of a GGUF file.

The gguf package's reader needs the whole file on disk, and seconds for a large vocabulary.
"""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any

from treadle.backends.formats import FORMATS, GGUF_TYPES
from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.checkpoint.parts import Part
from treadle.errors import ModelError

_NUMBER_CODES = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_READ_BYTES = 4 << 20


class _Cursor:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.position = 0
        self._buffer, self._buffer_start = b"", 0

    def take(self, count: int) -> bytes:
        at = self.position - self._buffer_start
        if at + count > len(self._buffer):
            self._refill(count)
            at = 0
        self.position += count
        return self._buffer[at : at + count]

    def _refill(self, count: int) -> None:
        left = self.part.size - self.position
        if count <= left:
            self._buffer_start = self.position
            self._buffer = self.part.read(self.position, min(max(count, _READ_BYTES), left))
        if count > min(left, len(self._buffer)):
            raise ModelError(f"{self.part.name} is cut short or damaged: it ends in its header")

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.unsigned(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.unsigned(4)
        if kind == _ARRAY:
            return self._values(self.unsigned(4), self.unsigned(8))
        [value] = self._values(kind, 1)
        # The shortest decimal gives back the 1e-5 or 0.6 that the model's makers wrote.
        return float(f"{value:.7g}") if type(value) is float else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if not (code := _NUMBER_CODES.get(kind)):
            raise ModelError(f"{self.part.name} is damaged: it has a value of the type {kind}")
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))


def read_header(parts: Sequence[Part]) -> Header:
    headers = [_read_part(part, index) for index, part in enumerate(parts)]
    for index, header in enumerate(headers):
        place = header.get("split.no", int, 0) + 1, max(header.get("split.count", int, 1), 1)
        if place != (index + 1, len(parts)):
            raise header.error(
                f"is part {place[0]} of {place[1]} of a split model, whose files need the names "
                f"that llama-gguf-split gives, such as NAME-{place[0]:05}-of-{place[1]:05}.gguf"
            )
    tensors = {name: info for header in headers for name, info in header.tensors.items()}
    rope_tables = {
        name: list(array("f", parts[info.part].read(info.offset, info.size)))
        for name, info in tensors.items()
        if name.startswith("rope_") and info.dtype == "f32" and info.shape == (info.size // 4,)
        if info.size <= _READ_BYTES
    }
    return Header([part.name for part in parts], headers[0].values, tensors, rope_tables)


def _read_part(part: Part, index: int) -> Header:
    cursor = _Cursor(part)
    if part.size < 4 or cursor.take(4) != b"GGUF":
        part.refuse_lfs_pointer()
        raise ModelError(
            f"{part.name} is not a GGUF file: name one, a model's folder or its hub id"
        )
    if (version := cursor.unsigned(4)) not in (2, 3):
        found = "big-endian GGUF" if version >> 16 else f"GGUF version {version}"
        raise ModelError(f"{part.name} is {found}; only little-endian versions 2 and 3 are read")
    tensor_count, key_count = cursor.unsigned(8), cursor.unsigned(8)
    values = {cursor.string(): cursor.value() for _ in range(key_count)}
    header = Header([part.name], values, {}, {})
    listed = [_read_tensor(cursor) for _ in range(tensor_count)]
    alignment = max(header.get("general.alignment", int, 32), 1)
    data_start = -(-cursor.position // alignment) * alignment
    for name, shape, type_number, offset in listed:
        dtype = _tensor_type(header, name, type_number)
        block_values, block_bytes = FORMATS[dtype][:2]
        if not shape or 0 in shape or shape[-1] % block_values:
            raise header.error(
                f"is damaged: {name!r} cannot be {dtype.upper()} of the shape {shape}"
            )
        size = math.prod(shape) // block_values * block_bytes
        header.tensors[name] = TensorInfo(index, data_start + offset, dtype, shape, size)
    needed = max((info.offset + info.size for info in header.tensors.values()), default=0)
    if needed > part.size:
        raise header.error(f"is cut short: it has {part.size} of {needed} bytes")
    return header


def _read_tensor(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int]:
    name, rank = cursor.string(), cursor.unsigned(4)
    if rank > 4:
        raise ModelError(f"{cursor.part.name} is damaged: a tensor has {rank} dimensions")
    shape = tuple(cursor.unsigned(8) for _ in range(rank))[::-1]
    return name, shape, cursor.unsigned(4), cursor.unsigned(8)


def _tensor_type(header: Header, name: str, number: int) -> str:
    if number in GGUF_TYPES:
        return GGUF_TYPES[number]
    from gguf.constants import GGMLQuantizationType

    kind = next((kind.name for kind in GGMLQuantizationType if kind == number), f"type {number}")
    raise header.error(
        f"holds {name!r} as {kind}, which is not supported; "
        f"choose a file with only {', '.join(GGUF_TYPES.values()).upper()}"
    )
