"""The CPU's ops. They compute nothing: they record a native program that each step replays."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Scope
from treadle.backends.cpu.packer import CpuVector
from treadle.backends.interface import Rope


@dataclass(eq=False)
class Slot:
    """Stands for activations. Once the model drops it, later ops reuse its buffer."""

    buffer: _native.Buffer
    scope: Scope

    @property
    def width(self) -> int:
        return self.buffer.width


class Recorder:
    def __init__(self, program: _native.Program, rows: int, head_dims: list[int]) -> None:
        self._program = program
        self._rows = rows
        self._head_dims = head_dims
        self._free_buffers: defaultdict[int, list[_native.Buffer]] = defaultdict(list)
        self._angles: dict[Rope, Slot] = {}

    def embed(self, table: _native.Matrix) -> Slot:
        output = self._new_slot(table.columns, Scope.tokens)
        self._program.embed(table, output.buffer)
        return output

    def norm(
        self, x: Slot, residual: Slot | None, weight: CpuVector, eps: float
    ) -> tuple[Slot, Slot]:
        total = x
        if residual is not None:
            total = self._new_slot(x.width, x.scope)
            self._program.add(x.scope, x.buffer, residual.buffer, total.buffer)
        normed = self._new_slot(x.width, x.scope)
        self._program.rms_norm(
            x.scope, total.buffer, weight.data, weight.format, eps, normed.buffer
        )
        return normed, total

    def linear(self, x: Slot, matrix: _native.Matrix) -> Slot:
        output = self._new_slot(matrix.outputs, x.scope)
        self._program.linear(x.scope, x.buffer, matrix, output.buffer)
        return output

    def mlp(self, x: Slot, gate_up: _native.Matrix, down: _native.Matrix) -> Slot:
        return self.linear(self.linear(x, gate_up), down)

    def attention(self, qkv: Slot, layer: int, query_heads: int, rope: Rope, scale: float) -> Slot:
        if rope not in self._angles:
            self._angles[rope] = self._new_slot(2 * len(rope.frequencies), Scope.tokens)
            self._program.rotary_angles(rope.frequencies, rope.scale, self._angles[rope].buffer)
        output = self._new_slot(query_heads * self._head_dims[layer], Scope.tokens)
        angles = self._angles[rope].buffer
        self._program.attention(qkv.buffer, angles, layer, query_heads, scale, output.buffer)
        return output

    def take_rows(self, x: Slot) -> Slot:
        output = self._new_slot(x.width, Scope.taken)
        self._program.take_rows(x.buffer, output.buffer)
        return output

    def _new_slot(self, width: int, scope: Scope) -> Slot:
        free = self._free_buffers[width]
        slot = Slot(free.pop() if free else _native.Buffer(self._rows, width), scope)
        weakref.finalize(slot, free.append, slot.buffer)
        return slot
