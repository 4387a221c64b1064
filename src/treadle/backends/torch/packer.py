"""Reading a checkpoint's tensors into PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.backends.formats import FLOAT_TYPES
from treadle.backends.interface import Activation, Expert, Floats, StoredMatrix, StoredTensor

_STORED_TYPES = {name: getattr(torch, torch_name) for torch_name, name in FLOAT_TYPES.items()}


@dataclass(frozen=True)
class TorchMatrix:
    weight: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False


@dataclass(frozen=True)
class TorchExperts:
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    activation: Activation


class TorchPacker:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._tensors: list[Tensor] = []

    @property
    def total_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def move_to(self, device: str) -> None:
        """Move all that was packed, under the model that holds it."""
        for tensor in self._tensors:
            tensor.data = tensor.to(device)

    def vector(self, values: Floats) -> Tensor:
        return self._new(torch.float32, len(values)).copy_(_read(values, torch.float32))

    def matrix(self, stored: StoredMatrix) -> TorchMatrix:
        weight, bias = self._stack(stored.parts), None
        if stored.bias is not None:
            bias = self._new(self._dtype, len(stored.bias)).copy_(_read(stored.bias, torch.float32))
        return TorchMatrix(weight, bias, stored.activation, stored.gated)

    def finish(self) -> None:
        pass

    def experts(self, experts: Sequence[Expert], activation: Activation) -> TorchExperts:
        gate_up = self._stack([part for expert in experts for part in (expert.gate, expert.up)])
        down = self._stack([expert.down for expert in experts])
        for stacked in (gate_up, down):
            stacked.data = stacked.unflatten(0, (len(experts), -1))
        return TorchExperts(gate_up, down, activation)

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
