"""Which LoRA adapter has which name and slot."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from treadle.args.server_args import ServerArgs
from treadle.errors import ModelError, RequestError
from treadle.messages import SetAdapter, TokenizedRequest
from treadle.runner.interface import Runner


class _Loaded(NamedTuple):
    path: str
    slot: int
    number: int


class AdapterTable:
    """An adapter that is unloaded or replaced keeps its slot until its requests have ended."""

    def __init__(self, args: ServerArgs, runner: Runner) -> None:
        self._runner, self._slots = runner, args.max_loaded_loras or 0
        self._base_name = args.model_name
        self._numbers = itertools.count(1)
        self._holders: Counter[int] = Counter()  # of each slot: its name, and open requests
        self._loaded: dict[str, _Loaded] = {}
        for slot, (name, path) in enumerate(args.adapters.items()):  # as the runner has loaded them
            self._name(name, path, slot)

    def paths(self) -> dict[str, str]:
        return {name: it.path for name, it in self._loaded.items()}

    def check(self, request: TokenizedRequest) -> None:
        if request.lora_path and request.lora_path not in self._loaded:
            known = ", ".join(map(repr, self._loaded)) or "none"
            raise RequestError(
                f"there is no adapter {request.lora_path!r}; the base model is "
                f"{self._base_name!r}, and the adapters are: {known}",
                status=404,
            )

    def bind(self, request: TokenizedRequest) -> None:
        if loaded := self._loaded.get(request.lora_path):
            request.adapter_slot, request.adapter_load = loaded.slot, loaded.number
            self._holders[loaded.slot] += 1

    def release(self, slot: int) -> None:
        if slot >= 0:
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._runner.forget_adapter(slot)

    def change(self, call: SetAdapter, confirm: Callable[[], None]) -> None:
        """Raise `ModelError`, or call `confirm`, before anything changes."""
        old = self._loaded.get(call.name)
        if call.path is None:
            if not old:
                raise ModelError(f"there is no adapter {call.name!r}")
            confirm()
            del self._loaded[call.name]
        else:
            if old and not call.may_replace:
                raise ModelError(f"the adapter {call.name!r} is loaded already")
            slot = self._free_slot(is_replacing=bool(old))
            self._runner.load_adapter(slot, call.path, confirm)
            self._name(call.name, call.path, slot)
        if old:
            self.release(old.slot)

    def _name(self, name: str, path: str, slot: int) -> None:
        self._loaded[name] = _Loaded(path, slot, next(self._numbers))
        self._holders[slot] += 1

    def _free_slot(self, *, is_replacing: bool) -> int:
        for slot in range(self._slots):
            if not self._holders[slot]:
                return slot
        ending = self._slots - len(self._loaded)
        fix = f"{ending} will be free once their requests end" if ending else "unload one"
        fix += ", since a replacement needs a free place too" * is_replacing
        raise ModelError(f"all {self._slots} places of --max-loaded-loras are taken: {fix}")
