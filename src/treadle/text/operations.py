"""Asking about the engine and changing it, for the native routes, gRPC and `Engine` alike."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec

from treadle.config.model_files import fetch_weights
from treadle.errors import ModelError
from treadle.messages import GetLoad, Load, UpdateWeights
from treadle.text import limits
from treadle.text.fields import Fields
from treadle.text.tokenizer_manager import TokenizerManager

UPDATE_FIELDS = frozenset(
    ("model_path", "load_format", "weight_version", "abort_all_requests", "flush_cache")
)
_GIB = 2**30
_MAX_PATH_CHARS = 4096


def treadle_version() -> str:
    try:
        return version("treadle")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"


async def get_load(manager: TokenizerManager) -> Load:
    return (await manager.control(GetLoad())).load


async def model_info(manager: TokenizerManager) -> dict[str, Any]:
    load = await get_load(manager)
    return {
        "model_path": load.model_path,
        "tokenizer_path": manager.server_args.model_path,
        "served_model_name": manager.server_args.model_name,
        "is_generation": True,
        "preferred_sampling_params": None,
        "weight_version": load.weight_version,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "model_type": manager.model_config.model_type,
        "architectures": [manager.model_config.architecture],
    }


async def server_info(
    manager: TokenizerManager, scheduler_infos: list[dict[str, Any]]
) -> dict[str, Any]:
    """The resolved arguments without the keys, what the scheduler said at start, and its load."""
    load, scheduler_info = await get_load(manager), scheduler_infos[0]
    states = [_state(manager, scheduler_info, replica) for replica in load.replicas or [load]]
    return {
        **scheduler_info,
        **manager.server_args.info(),
        "model_path": load.model_path,
        "tokenizer_path": manager.server_args.model_path,
        "weight_version": load.weight_version,
        "version": treadle_version(),
        "internal_states": states,
    }


def _state(manager: TokenizerManager, scheduler_info: dict[str, Any], load: Load) -> dict[str, Any]:
    state = {
        "last_gen_throughput": load.generation_throughput,
        "memory_usage": {
            "weight": scheduler_info.get("weight_bytes", 0) / _GIB,
            "kvcache": load.max_total_tokens * manager.model_config.kv_bytes_per_token / _GIB,
            "token_capacity": load.max_total_tokens,
            "graph": 0,
        },
        **msgspec.structs.asdict(load),
    }
    if manager.server_args.speculative_algorithm:
        state["avg_spec_accept_length"] = load.spec_accept_length
    del state["replicas"]
    return state


async def update_weights_from_disk(
    manager: TokenizerManager, values: Mapping[str, Any]
) -> tuple[bool, str, int]:
    """Return whether it worked, why or why not, and how many requests waited for it."""
    fields = Fields(values)
    model_path = fields.string("model_path", "", _MAX_PATH_CHARS)
    if not model_path or not model_path.isprintable():
        raise fields.must_be("model_path", "a folder, a GGUF file or a hub id")
    if fields.string("load_format", "auto") not in ("auto", "safetensors"):
        raise fields.must_be("load_format", "auto or safetensors")
    if not fields.boolean("flush_cache", True):
        raise fields.error("flush_cache", "cannot be false: the cache holds the old weights' work")
    call = UpdateWeights(
        model_path=model_path,
        weight_version=fields.string("weight_version", None, limits.MAX_NAME_CHARS),
        abort_all_requests=fields.boolean("abort_all_requests"),
    )
    try:
        await asyncio.to_thread(fetch_weights, model_path)  # a download must not stop the steps
    except (ModelError, OSError, RuntimeError) as error:
        return False, str(error), 0
    reply = await manager.control(call)
    message = reply.message or f"the weights are now those of {model_path}"
    return reply.success, message, reply.load.queued_requests
