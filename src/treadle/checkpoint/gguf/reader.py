"""A GGUF file's tensors, under their Hugging Face names and with their blocks as they are."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.backends.formats import FORMATS
from treadle.backends.interface import StoredTensor, row_bytes
from treadle.checkpoint.gguf.header import TensorInfo
from treadle.checkpoint.tensors import FileTensor, Slices, View, row_batches, widened
from treadle.errors import ModelError

_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class GgufListing:
    """What the header tells of the tensors. One that stacks all experts has {} in its name."""

    def __init__(self, tensors: dict[str, TensorInfo], files: Sequence[Path | str]) -> None:
        self._tensors, self._files = tensors, files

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


class GgufCheckpoint(GgufListing):
    def __init__(
        self,
        tensors: dict[str, TensorInfo],
        files: list[Path],
        view: Callable[[str, StoredTensor], StoredTensor],
    ) -> None:
        super().__init__(tensors, files)
        self._view = view

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        info = self.info(name, shape)
        path = Path(self._files[info.part])
        # Mapping past a file's end would kill the process.
        if not path.is_file() or info.offset + info.size > path.stat().st_size:
            raise ModelError(f"{path} is cut short: it ends before {name}")
        return self._view(name, _GgufTensor(path, info.offset, info.dtype, shape))


class _GgufTensor(FileTensor):
    def to_float32(self) -> StoredTensor:
        return widened(self) if FORMATS[self.dtype].is_float else _Dequantized(self, dtype="f32")


class _Dequantized(View):
    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        import numpy as np
        from gguf.constants import GGMLQuantizationType
        from gguf.quants import dequantize

        kind = GGMLQuantizationType[self.base.dtype.upper()]
        for rows in row_batches(self, start, stop):
            for first, data in self.base.slices(rows.start, rows.stop):
                blocks = np.frombuffer(data, np.uint8).reshape(-1, row_bytes(self.base))
                yield first, dequantize(blocks, kind).data.cast("B")
