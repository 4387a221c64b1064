"""From a LoRA adapter's modules to the matrices that a rank has fused and cut from them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from treadle.backends.interface import AdapterRoom, LowRank, Matrix, Packer, StoredMatrix
from treadle.checkpoint.peft import LoraModule
from treadle.checkpoint.tensors import read_floats
from treadle.errors import ModelError

# What comes before a layer's number depends on the class that the adapter was trained with.
_IN_LAYER = re.compile(r".*?\.(\d+)\.(.*)")


@dataclass(frozen=True)
class Origin:
    """Which part of which module of a checkpoint a projection is."""

    module: str
    shape: tuple[int, int]  # of the whole module
    columns: range
    row_picks: tuple[Sequence[range], ...] = ()  # each picks among the rows of the one before
    alias: Origin | None = None  # the same part, where a GGUF file hides which module it was

    def spellings(self) -> list[Origin]:
        if not (alias := self.alias):
            return [self]
        picks = (*alias.row_picks, *self.row_picks)
        return [self, replace(alias, columns=self.columns, row_picks=picks)]


class Adapters:
    """Keeps room for adapters in one load of a model, and fills it."""

    def __init__(self, slots: int, max_rank: int, targets: Collection[str] = ()) -> None:
        """`targets` are the last words of modules' names. None means all."""
        self.slots, self.max_rank, self.targets = slots, max_rank, targets
        self.module_names: set[str] = set()  # that could be targets
        self._matrices: list[tuple[Packer, Matrix, Sequence[int] | None, list[list[Origin]]]] = []

    def pack(
        self, packer: Packer, stored: StoredMatrix, origins: Sequence[Origin | None]
    ) -> Matrix:
        spelled = [origin.spellings() if origin else [] for origin in origins]
        self.module_names |= {it.module.rpartition(".")[2] for each in spelled for it in each}
        own = [[it for it in each if self._is_target(it.module)] for each in spelled]
        if not any(own):
            return packer.matrix(stored)
        room = AdapterRoom(self.slots, tuple(self.max_rank if it else 0 for it in own))
        matrix = packer.matrix(replace(stored, adapters=room))
        self._matrices.append((packer, matrix, stored.input_order, own))
        return matrix

    def check(self, path: str, modules: dict[str, LoraModule], layers: range, count: int) -> None:
        """Raise unless all that it has for these of the model's `count` layers fits."""
        origins = (it for *_, own in self._matrices for each in own for it in each)
        shapes = {_place(it.module): it.shape for it in origins}
        for name, module in modules.items():
            place, shape = _place(name), (module.up.shape[0], module.down.shape[1])
            if module.rank > self.max_rank:
                raise ModelError(
                    f"the adapter {path} has the rank {module.rank}: raise --max-lora-rank "
                    f"from {self.max_rank}"
                )
            if 0 <= place[0] < count and place[0] not in layers:
                continue
            if place not in shapes and not any(read_floats(module.up)):
                continue  # never trained, as in layers whose keys come from another
            if not self._is_target(name):
                raise ModelError(
                    f"the adapter {path} changes {name}: add it to --lora-target-modules"
                )
            if place not in shapes:
                raise ModelError(
                    f"the adapter {path} changes {name}, which is not supported or not in this "
                    "model: embeddings, the head and experts cannot be adapted"
                )
            if shape != shapes[place]:
                raise ModelError(
                    f"the adapter {path} is for another model: its {name} has the shape {shape}, "
                    f"not {shapes[place]}"
                )

    def fill(self, slot: int, modules: dict[str, LoraModule]) -> None:
        by_place = {_place(name): (name, module) for name, module in modules.items()}
        for packer, matrix, order, origins in self._matrices:
            parts = [_find(by_place, spellings, order) for spellings in origins]
            packer.set_adapter(matrix, slot, parts)

    def _is_target(self, module: str) -> bool:
        return not self.targets or module.rpartition(".")[2] in self.targets


def _place(module: str) -> tuple[int, str]:
    """Its layer, or -1, and its name there."""
    found = _IN_LAYER.fullmatch(module)
    return (int(found[1]), found[2]) if found else (-1, module.rpartition(".")[2])


def _find(
    modules: dict[tuple[int, str], tuple[str, LoraModule]],
    spellings: list[Origin],
    order: Sequence[int] | None,
) -> LowRank | None:
    for origin in spellings:
        if named := modules.get(_place(origin.module)):
            return _cut(*named, origin, order)
    return None


def _cut(name: str, module: LoraModule, origin: Origin, order: Sequence[int] | None) -> LowRank:
    import numpy as np

    down, up = (np.asarray(read_floats(it)).reshape(it.shape) for it in (module.down, module.up))
    up = up * np.float32(module.scale)
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise ModelError(f"the adapter's {name} has values that are not finite")
    for ranges in origin.row_picks:
        up = np.concatenate([up[rows.start : rows.stop] for rows in ranges])
    down = down[:, origin.columns.start : origin.columns.stop]
    return LowRank(down if order is None else down[:, order], up)
