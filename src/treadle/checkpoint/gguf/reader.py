"""A GGUF file's tensors, under their Hugging Face names and with their blocks as they are."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.backends.formats import FORMATS
from treadle.backends.interface import StoredTensor
from treadle.checkpoint.gguf.header import TensorInfo
from treadle.checkpoint.tensors import FileTensor
from treadle.errors import ModelError

_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class GgufCheckpoint:
    """A tensor that stacks all experts has {} in its name. Only `tensor` needs the files."""

    def __init__(
        self,
        tensors: dict[str, TensorInfo],
        files: Sequence[Path | str],
        view: Callable[[str, StoredTensor], StoredTensor] = lambda name, tensor: tensor,
    ) -> None:
        self._tensors, self._files, self._view = tensors, files, view

    def __contains__(self, name: str) -> bool:
        return _EXPERT.sub("{}", name) in self._tensors

    def info(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        info, expert = self._tensors.get(_EXPERT.sub("{}", name)), _EXPERT.search(name)
        if not info or (expert and int(expert[0]) >= info.shape[0]):
            raise ModelError(f"{self._files[0]} has no tensor for {name}")
        if expert:
            size = info.size // info.shape[0]
            offset = info.offset + int(expert[0]) * size
            info = info._replace(offset=offset, shape=info.shape[1:], size=size)
        path = self._files[info.part]
        if info.shape != shape:
            raise ModelError(
                f"{path} has the shape {info.shape} for {name}, but its keys imply {shape}"
            )
        if len(shape) == 1 and not FORMATS[info.dtype].is_float:
            kind = info.dtype.upper()
            raise ModelError(f"{path} holds the vector {name} as {kind}, not as floats")
        return info

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        info = self.info(name, shape)
        path = Path(self._files[info.part])
        # Mapping past a file's end would kill the process.
        if not path.is_file() or info.offset + info.size > path.stat().st_size:
            raise ModelError(f"{path} is cut short: it ends before {name}")
        return self._view(name, FileTensor(path, info.offset, info.dtype, shape))
