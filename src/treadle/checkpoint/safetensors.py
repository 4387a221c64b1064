"""Reading safetensors files a few rows at a time.

The safetensors package needs torch to hand over bf16, and copies each tensor whole.
"""

from pathlib import Path
from typing import Protocol

import msgspec

from treadle.backends.formats import FLOAT_TYPES
from treadle.backends.interface import StoredTensor, row_bytes
from treadle.checkpoint.tensors import FileTensor
from treadle.errors import ModelError


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class TensorSource(Protocol):
    """Where a model's tensors come from, under their Hugging Face names."""

    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        """The tensor of this name, which must have this shape."""


class Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self._entries: dict[str, tuple[Path, int, _Entry]] = {}
        for path in files:
            data_start, entries = _read_header(path)
            self._entries |= {name: (path, data_start, entry) for name, entry in entries.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, name: str, *shape: int) -> FileTensor:
        if name not in self._entries:
            raise ModelError(f"the checkpoint has no tensor {name}")
        path, data_start, entry = self._entries[name]
        if (dtype := entry.dtype.lower()) not in FLOAT_TYPES.values():
            raise ModelError(f"{name} is {entry.dtype}; only BF16, F16 and F32 weights are read")
        if entry.shape != shape:
            raise ModelError(f"{name} has the shape {entry.shape}, but config.json implies {shape}")
        start, end = entry.data_offsets
        tensor = FileTensor(path, data_start + start, dtype, shape)
        if start < 0 or end - start != shape[0] * row_bytes(tensor):
            raise ModelError(f"{path} is damaged: the size of {name} does not fit its shape")
        return tensor


def _read_header(path: Path) -> tuple[int, dict[str, _Entry]]:
    """Return where the data starts, and the tensors' entries."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")
            if data_start > size:
                raise ModelError(f"{path} is cut short or is not a safetensors file")
            header = msgspec.json.decode(file.read(data_start - 8), type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    needed = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > size:
        raise ModelError(f"{path} is cut short: it has {size} of {needed} bytes")
    return data_start, entries
