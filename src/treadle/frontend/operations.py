"""Asking about the engine and changing it, for the native routes, gRPC and `Engine` alike."""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec

from treadle import limits
from treadle.checkpoint.model_files import fetch_weights
from treadle.errors import ModelError
from treadle.frontend.fields import Fields
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.messages import Abort, GetLoad, Load, Pause, PauseMode, UpdateWeights
from treadle.units import GIB
from treadle.version import treadle_version

UPDATE_FIELDS = frozenset(
    ("model_path", "load_format", "weight_version", "abort_all_requests", "flush_cache")
)
_MAX_PATH_CHARS = 4096
_INT32_MAX = 2**31 - 1  # what gRPC's field holds


async def get_load(manager: TokenizerManager) -> Load:
    return (await manager.control(GetLoad())).load


async def load_report(manager: TokenizerManager, dp_rank: int | None = None) -> dict[str, Any]:
    """What gateways balance by: the load of each replica, or of one, and of all together."""
    load = await get_load(manager)
    replicas = load.replicas or [load]
    dp_rank = Fields({"dp_rank": dp_rank}).integer("dp_rank", None, 0, len(replicas) - 1)
    ranks = range(len(replicas)) if dp_rank is None else [dp_rank]
    return {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": treadle_version(),
        "dp_rank_count": len(replicas),
        "loads": [_replica_load(manager, rank, replicas[rank]) for rank in ranks],
        "aggregate": {
            "total_running_reqs": load.running_requests,
            "total_waiting_reqs": load.queued_requests,
            "total_reqs": load.running_requests + load.queued_requests,
            "total_tokens": load.used_tokens + load.queued_tokens,
            "avg_token_usage": load.used_tokens / load.max_total_tokens,
            "avg_throughput": load.generation_throughput / len(replicas),
        },
    }


def _replica_load(manager: TokenizerManager, dp_rank: int, load: Load) -> dict[str, Any]:
    return {
        "dp_rank": dp_rank,
        "num_running_reqs": load.running_requests,
        "num_waiting_reqs": load.queued_requests,
        "num_total_reqs": load.running_requests + load.queued_requests,
        "num_used_tokens": load.used_tokens,
        "num_waiting_uncached_tokens": min(load.queued_tokens, _INT32_MAX),
        "num_total_tokens": load.used_tokens + load.queued_tokens,
        "max_total_num_tokens": load.max_total_tokens,
        "max_running_requests": manager.server_args.max_running_requests,
        "token_usage": load.used_tokens / load.max_total_tokens,
        "gen_throughput": load.generation_throughput,
        "cache_hit_rate": load.cache_hit_rate,
    }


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
    replicas = load.replicas or [load]
    cache_bytes = sum(info.get("cache_bytes", 0) for info in scheduler_infos) // len(replicas)
    memory = {"weight": scheduler_info.get("weight_bytes", 0) / GIB, "kvcache": cache_bytes / GIB}
    states = [_state(manager, memory, replica) for replica in replicas]
    return {
        **scheduler_info,
        **manager.server_args.info(),
        "model_path": load.model_path,
        "tokenizer_path": manager.server_args.model_path,
        "weight_version": load.weight_version,
        "version": treadle_version(),
        "internal_states": states,
    }


def _state(manager: TokenizerManager, memory: dict[str, float], load: Load) -> dict[str, Any]:
    state = {
        "last_gen_throughput": load.generation_throughput,
        "memory_usage": memory | {"token_capacity": load.max_total_tokens, "graph": 0},
        **msgspec.structs.asdict(load),
    }
    if manager.server_args.speculative_algorithm:
        state["avg_spec_accept_length"] = load.spec_accept_length
    del state["replicas"]
    return state


async def abort(manager: TokenizerManager, values: Mapping[str, Any]) -> None:
    """End the requests with exactly this `rid`, or with `abort_all` all of them."""
    fields = Fields(values)
    rid, abort_all = fields.string("rid", ""), fields.boolean("abort_all")
    if not (rid or abort_all):
        raise fields.error("rid", "is needed, unless abort_all is true")
    await manager.control(Abort(rid=None if abort_all else rid))


async def pause(manager: TokenizerManager, mode: Any) -> None:
    if mode not in (None, *get_args(PauseMode)):
        raise Fields({"mode": mode}).must_be("mode", "abort, retract or in_place")
    await manager.control(Pause(mode=mode or "abort"))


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
