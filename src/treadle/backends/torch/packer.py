"""Reading a checkpoint's tensors into PyTorch's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from treadle.backends.formats import FLOAT_TYPES
from treadle.backends.interface import (
    Activation,
    Expert,
    Floats,
    LowRank,
    StoredMatrix,
    StoredTensor,
)

_STORED_TYPES = {name: getattr(torch, torch_name) for torch_name, name in FLOAT_TYPES.items()}


@dataclass(frozen=True)
class TorchAdapters:
    """All slots' adapters of one part of a matrix. Unused ranks are zeros."""

    outputs: slice
    down: Tensor  # [slots, rank, inputs]
    up: Tensor  # [outputs, slots, rank]


@dataclass(frozen=True)
class TorchMatrix:
    weight: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False
    input_order: Tensor | None = None
    adapters: Sequence[TorchAdapters | None] = ()  # by part


@dataclass(frozen=True)
class TorchExperts:
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    activation: Activation
    gate_up_bias: Tensor | None = None  # these two have a row for each expert
    down_bias: Tensor | None = None


class TorchPacker:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._tensors: list[Tensor] = []
        self._uncounted: list[Tensor] = []  # that are not the model's weights

    @property
    def total_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def move_to(self, device: str) -> None:
        """Move all that was packed, under the model that holds it."""
        for tensor in (*self._tensors, *self._uncounted):
            tensor.data = tensor.to(device)

    def vector(self, values: Floats) -> Tensor:
        return self._new(torch.float32, len(values)).copy_(_read(values, torch.float32))

    def matrix(self, stored: StoredMatrix) -> TorchMatrix:
        weight, order = self._stack(stored.parts), None
        if stored.input_order is not None:
            self._uncounted.append(order := torch.tensor(stored.input_order, device=self._device))
        bias, adapters = self._biases([stored.bias]), list(self._adapters(stored))
        return TorchMatrix(weight, bias, stored.activation, stored.gated, order, adapters)

    def set_adapter(self, matrix: TorchMatrix, slot: int, parts: Sequence[LowRank | None]) -> None:
        for held, part in zip(matrix.adapters, parts, strict=True):
            if held:
                held.down[slot], held.up[:, slot] = 0, 0
            if held and part:
                held.down[slot, : len(part.down)] = torch.tensor(part.down)
                held.up[:, slot, : len(part.down)] = torch.tensor(part.up)

    def finish(self) -> None:
        pass

    def experts(self, experts: Sequence[Expert], activation: Activation) -> TorchExperts:
        gate_up = self._stack([part for expert in experts for part in (expert.gate, expert.up)])
        down = self._stack([expert.down for expert in experts])
        gate_up_bias = self._biases([expert.gate_up_bias for expert in experts])
        down_bias = self._biases([expert.down_bias for expert in experts])
        for stacked in (gate_up, down, gate_up_bias, down_bias):
            if stacked is not None:
                stacked.data = stacked.unflatten(0, (len(experts), -1))
        return TorchExperts(gate_up, down, activation, gate_up_bias, down_bias)

    def _biases(self, biases: Sequence[Floats | None]) -> Tensor | None:
        if not (given := [_read(bias, torch.float32) for bias in biases if bias is not None]):
            return None
        return self._new(self._dtype, sum(map(len, given))).copy_(torch.cat(given))

    def _adapters(self, stored: StoredMatrix) -> Iterator[TorchAdapters | None]:
        if not stored.adapters:
            return
        slots, first = stored.adapters.slots, 0
        zeros = partial(torch.zeros, dtype=self._dtype, device=self._device)
        for part, rank in zip(stored.parts, stored.adapters.ranks, strict=True):
            (rows, columns), outputs = part.shape, slice(first, first := first + part.shape[0])
            self._uncounted += (pair := [zeros(slots, rank, columns), zeros(rows, slots, rank)])
            yield TorchAdapters(outputs, *pair) if rank else None

    def _stack(self, parts: Sequence[StoredTensor]) -> Tensor:
        heights, columns = [part.shape[0] for part in parts], parts[0].shape[1]
        stacked = self._new(self._dtype, sum(heights), columns)
        for part, target in zip(parts, stacked.split(heights), strict=True):
            floats = part if part.dtype in _STORED_TYPES else part.to_float32()
            for first, data in floats.slices():
                rows = _read(data, _STORED_TYPES[floats.dtype]).view(-1, columns)
                target[first : first + len(rows)] = rows
        return stacked

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        self._tensors.append(torch.empty(shape, dtype=dtype, device=self._device))
        return self._tensors[-1]


def _read(data: memoryview | Floats, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)  # a copy: tensors cannot be read-only
