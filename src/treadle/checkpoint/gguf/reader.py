"""A GGUF file's tensors, under their Hugging Face names and with their blocks as they are."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from treadle.backends.formats import FORMATS
from treadle.backends.interface import StoredTensor
from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.checkpoint.tensors import FileTensor, reshape
from treadle.errors import ModelError

Opener = Callable[[TensorInfo], StoredTensor]


class Naming(Protocol):
    """How an architecture lies in its files."""

    def tensors(self, header: Header) -> dict[str, TensorInfo]: ...

    def stored_name(self, name: str) -> str: ...

    def view(self, header: Header, name: str, tensor: StoredTensor) -> StoredTensor: ...


class GgufCheckpoint:
    def __init__(self, header: Header, naming: Naming, open_tensor: Opener) -> None:
        self.tensors = naming.tensors(header)
        self._header, self._naming, self._open = header, naming, open_tensor

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        header, stored_name = self._header, self._naming.stored_name
        if not (info := self.tensors.get(name)):
            raise header.error(f"has no tensor {stored_name(name)}")
        # The converter drops dimensions of size 1.
        if info.shape not in (shape, tuple(size for size in shape if size > 1)):
            raise header.error(
                f"has the shape {info.shape} for {stored_name(name)}, but its keys imply {shape}"
            )
        if len(info.shape) == 1 and not FORMATS[info.dtype].is_float:
            kind = info.dtype.upper()
            raise header.error(f"holds the vector {stored_name(name)} as {kind}, not as floats")
        return reshape(self._naming.view(header, name, self._open(info)), *shape)


def open_in(files: Sequence[Path], info: TensorInfo) -> StoredTensor:
    path = files[info.part]
    # Mapping past a file's end would kill the process.
    if not path.is_file() or info.offset + info.size > path.stat().st_size:
        raise ModelError(f"{path} is cut short: it ends before one of its tensors")
    return FileTensor(path, info.offset, info.dtype, info.shape)
