"""A quantized checkpoint, which gives each module's `weight` whichever tensors hold it."""

import math
from collections.abc import Iterable
from pathlib import Path

from treadle.backends.formats import GROUP_VALUES
from treadle.backends.interface import StoredTensor
from treadle.checkpoint.parts import Part
from treadle.checkpoint.quantized.scheme import Scheme, unsupported
from treadle.checkpoint.quantized.views import Fp8, Groups, Integers, Mxfp4, Table
from treadle.checkpoint.safetensors import Array, Checkpoint
from treadle.checkpoint.tensors import Shuffled
from treadle.errors import ModelError

_FLOATS = ("F32", "F16", "BF16")


class QuantizedCheckpoint(Checkpoint):
    """Each module is read by the tensors that it has, as some are left in 16 bits."""

    def __init__(self, files: Iterable[Path | Part], scheme: Scheme) -> None:
        super().__init__(files)
        self._scheme = scheme

    def __contains__(self, name: str) -> bool:
        return any(
            each in self.entries for each in (name, f"{name}_packed", _beside(name, "qweight"))
        )

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        if name.endswith("_blocks"):
            return self._mxfp4(name, name.removesuffix("blocks") + "scales", shape)
        if name.endswith(".weight") and len(shape) == 2:
            if _beside(name, "qweight") in self.entries:
                return self._awq_or_gptq(name, *shape)
            if f"{name}_packed" in self.entries:
                return self._packed(name, *shape)
            if name in self.entries and self.entries[name][2].dtype not in _FLOATS:
                return self._bytes(name, *shape)
        return super().tensor(name, *shape)

    def _awq_or_gptq(self, name: str, rows: int, columns: int) -> StoredTensor:
        scheme, is_awq = self._scheme, self._scheme.method == "awq"
        if scheme.method not in ("awq", "gptq"):
            raise unsupported(f"this {scheme.method} checkpoint has {_beside(name, 'qweight')}")
        shapes = {bits: (columns * bits // 32, rows) for bits in (4, 8) if columns * bits % 32 == 0}
        shapes = {4: (columns, -(-rows // 8))} if is_awq else shapes
        stored, bits = self._packed_array(_beside(name, "qweight"), shapes)
        scales = self.array(_beside(name, "scales"), *_FLOATS)
        count = scales.shape[0] if scales.shape else 1
        self._check(_beside(name, "scales"), scales, (count, rows))
        zeros, _ = self._packed_array(
            _beside(name, "qzeros"), {bits: (count, -(-rows * bits // 32))}
        )
        size = self._group_size(name, columns, count)
        groups = self._groups(_beside(name, "g_idx"), columns, size)
        is_shuffled = scheme.is_shuffled and bool(groups)
        matrix = Integers(
            name,
            (rows, columns),
            Table(stored, True, bits, packs_channels=is_awq, is_interleaved=is_awq),
            Table(scales, True),
            Table(zeros, True, bits, True, is_awq, scheme.zeros_less_one),
            size,
            is_symmetric=scheme.is_symmetric,
            groups=groups,
            is_shuffled=is_shuffled,
        )
        return Shuffled(matrix, groups) if groups and is_shuffled else matrix

    def _packed(self, name: str, rows: int, columns: int) -> StoredTensor:
        if self.entries[f"{name}_packed"][2].dtype == "U8":
            return self._mxfp4(f"{name}_packed", f"{name}_scale", (rows, columns))
        shapes = {bits: (rows, -(-columns * bits // 32)) for bits in (4, 8)}
        stored, bits = self._packed_array(f"{name}_packed", shapes)
        return self._integers(name, (rows, columns), Table(stored, bits=bits))

    def _bytes(self, name: str, rows: int, columns: int) -> StoredTensor:
        stored = self._check(name, self.array(name, "I8", "F8_E4M3"), (rows, columns))
        if stored.dtype == "I8":
            return self._integers(name, stored.shape, Table(stored))
        # Despite its name, weight_scale_inv multiplies too.
        key = f"{name}_scale_inv" if f"{name}_scale_inv" in self.entries else f"{name}_scale"
        scales = self.array(key, *_FLOATS)
        down = scales.shape[0] if scales.shape else 1
        across = math.prod(scales.shape) // down
        block = self._group_size(name, rows, down), self._group_size(name, columns, across)
        return Fp8(stored, scales, block)

    def _integers(self, name: str, shape: tuple[int, ...], codes: Table) -> StoredTensor:
        """As compressed-tensors writes them."""
        (rows, columns), scales = shape, self.array(f"{name}_scale", *_FLOATS)
        count = max(math.prod(scales.shape) // rows, 1)
        if math.prod(scales.shape) > 1:
            self._check(f"{name}_scale", scales, (rows, count))
        zeros = None
        if (key := f"{name}_zero_point") in self.entries:
            stored = self.array(key, "I8", *["I32"] * bool(codes.bits))
            if stored.dtype == "I32":
                self._check(key, stored, (-(-rows * codes.bits // 32), count))
                zeros = Table(stored, bits=codes.bits, packs_channels=True)
            elif codes.bits == 4:
                raise unsupported(f"{key} is not packed like its weights")
            else:
                zeros = Table(self._check(key, stored, scales.shape))
        size = self._group_size(name, columns, count)
        groups = self._groups(f"{name}_g_idx", columns, size)
        options = {"is_symmetric": not zeros, "is_shuffled": bool(groups)}
        matrix = Integers(name, shape, codes, Table(scales), zeros, size, groups=groups, **options)
        return Shuffled(matrix, groups) if groups else matrix

    def _mxfp4(self, name: str, scales_name: str, shape: tuple[int, ...]) -> StoredTensor:
        *outer, columns = shape
        groups, codes = columns / GROUP_VALUES, self.array(name, "U8")
        if self.entries.get(scales_name) and self.entries[scales_name][2].dtype != "U8":
            raise unsupported(f"{name} is NVFP4")
        self._check(name, codes, (*outer, groups, 16) if len(outer) > 1 else (*outer, columns / 2))
        return Mxfp4(
            shape, codes, self._check(scales_name, self.array(scales_name, "U8"), (*outer, groups))
        )

    def _packed_array(self, name: str, shapes: dict[int, tuple[int, int]]) -> tuple[Array, int]:
        """Its shape tells the bits of a code."""
        stored = self.array(name, "I32")
        for bits, shape in shapes.items():
            if stored.shape == shape:
                return stored, bits
        expected = " or ".join(f"{shape} in {bits} bits" for bits, shape in shapes.items())
        raise unsupported(f"{name} has the shape {stored.shape} in place of {expected}")

    def _groups(self, name: str, columns: int, size: int) -> Groups | None:
        if name not in self.entries:
            return None
        return Groups(self._check(name, self.array(name, "I32", "I64"), (columns,)), size)

    def _group_size(self, name: str, length: int, count: int) -> int:
        """The last group may be short."""
        for size in (length // count, *self._scheme.group_sizes)[::-1]:
            if size and -(-length // size) == count:
                return size
        raise ModelError(f"{name} has {count} scales for {length} values, which fits no group size")

    @staticmethod
    def _check(name: str, stored: Array, shape: tuple[float, ...]) -> Array:
        if stored.shape != shape:
            raise ModelError(
                f"{name} has the shape {stored.shape}, but config.json implies {shape}"
            )
        return stored


def _beside(name: str, other: str) -> str:
    return name.removesuffix("weight") + other
