"""A GGUF file's tensors, under their Hugging Face names and with their blocks as they are."""

from pathlib import Path

from treadle.backends.formats import BLOCKS
from treadle.backends.interface import StoredTensor, row_bytes
from treadle.checkpoint.gguf.folder import TENSORS
from treadle.checkpoint.json_file import read_json
from treadle.checkpoint.tensors import FileTensor, Slices, View, row_batches, widened
from treadle.errors import ModelError

_ROTATED = ("q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias")


class GgufCheckpoint:
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self._files = files
        self._entries = read_json(folder / TENSORS)
        config = read_json(folder / "config.json")
        self._paired_width = config["head_dim"] if config["model_type"] == "llama" else 0

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._entries:
            raise ModelError(f"{self._files[0]} has no tensor for {name}")
        part, offset, dtype, stored_shape = self._entries[name]
        path = self._files[part]
        if tuple(stored_shape) != shape:
            raise ModelError(
                f"{path} has the shape {tuple(stored_shape)} for {name}, but its keys imply {shape}"
            )
        if len(shape) == 1 and BLOCKS[dtype][0] > 1:
            raise ModelError(f"{path} holds the vector {name} as {dtype.upper()}, not as floats")
        tensor = _GgufTensor(path, offset, dtype, shape)
        # Mapping past a file's end would kill the process.
        if not path.is_file() or offset + shape[0] * row_bytes(tensor) > path.stat().st_size:
            raise ModelError(f"{path} is cut short: it ends before {name}")
        if self._paired_width and name.endswith(_ROTATED):
            return _Unpaired(tensor, self._paired_width)
        return tensor


class _GgufTensor(FileTensor):
    def to_float32(self) -> StoredTensor:
        return widened(self) if BLOCKS[self.dtype][0] == 1 else _Dequantized(self, dtype="f32")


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


class _Unpaired(View):
    """llama.cpp stores a head's rows `i` and `i + width / 2`, which turn together, side by side."""

    def __init__(self, base: StoredTensor, width: int) -> None:
        super().__init__(base)
        self._width = width

    def slices(self, start: int = 0, stop: int | None = None) -> Slices:
        size, width = row_bytes(self), self._width
        for rows in row_batches(self, start, stop):
            first, last = rows.start // width * width, -(-rows.stop // width) * width
            heads = memoryview(b"".join(bytes(data) for _, data in self.base.slices(first, last)))
            places = (divmod(row - first, width) for row in rows)
            starts = ((head * width + 2 * i % width + 2 * i // width) * size for head, i in places)
            yield rows.start, memoryview(b"".join(heads[at : at + size] for at in starts))

    def to_float32(self) -> StoredTensor:
        return _Unpaired(self.base.to_float32(), self._width)
