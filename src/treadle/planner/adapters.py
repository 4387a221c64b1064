"""Settling the room for LoRA adapters, and checking the first ones before any weights load."""

import copy

from treadle.args.server_args import DEFAULT_LOADED_LORAS, DEFAULT_LORA_RANK, Args, ServerArgs
from treadle.backends.counting import CountingPacker
from treadle.checkpoint.peft import read_adapter
from treadle.errors import ConfigError
from treadle.models.adapters import Adapters
from treadle.models.config import ModelConfig
from treadle.models.shard import Shard
from treadle.planner.dry_run import DryRun


def settle_adapters(server_args: Args, model: ModelConfig) -> Args:
    if not server_args.enable_lora:
        return server_args
    args = copy.copy(server_args)
    first = {path: read_adapter(path) for path in args.adapters.values()}
    ranks = [module.rank for modules in first.values() for module in modules.values()]
    args.max_lora_rank = args.max_lora_rank or max([DEFAULT_LORA_RANK, *ranks])
    args.max_loaded_loras = args.max_loaded_loras or max(
        DEFAULT_LOADED_LORAS, len(args.adapters) + 1
    )
    room = adapter_room(args)
    assert room
    DryRun(model, args.load_format).load(Shard(), CountingPacker("torch", None, "float32"), room)
    if unknown := set(room.targets) - room.module_names:
        raise ConfigError(
            f"--lora-target-modules has {min(unknown)!r}, but this model's are "
            f"{', '.join(sorted(room.module_names))}"
        )
    for path, modules in first.items():
        room.check(path, modules, range(model.num_layers), model.num_layers)
    return args


def adapter_room(args: ServerArgs) -> Adapters | None:
    """A new one, for one load of the model."""
    if not args.enable_lora:
        return None
    targets = () if "all" in args.lora_target_modules else args.lora_target_modules
    slots, rank = (
        args.max_loaded_loras or DEFAULT_LOADED_LORAS,
        args.max_lora_rank or DEFAULT_LORA_RANK,
    )
    return Adapters(slots, rank, targets)
