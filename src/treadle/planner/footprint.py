"""How much memory a model and the processes around it take, from `config.json` alone."""

import math
from dataclasses import dataclass
from typing import Self

from treadle.args.server_args import ServerArgs
from treadle.models.model_config import ModelConfig
from treadle.models.shard import Shard
from treadle.planner.ranks import position_of
from treadle.units import MIB, round_up

_BYTES_PER_WEIGHT = {"int8": 1.04, "int4": 0.54}  # scales included
_ENGINE_BYTES = 350 * MIB  # one process of each kind, with the runner's working memory
_EXTRA_PROCESS_BYTES = 150 * MIB
_TORCH_BYTES = 250 * MIB
_USUAL_VOCABULARY = 65_536  # what those figures cover
_BYTES_PER_FURTHER_TOKEN = 1024  # in each worker's tokenizer and in each replica's grammar process
_TREE_BYTES_PER_TOKEN = 32  # all that a token costs the KV pool if no layer attends to everything


@dataclass(frozen=True)
class Footprint:
    """The bytes that ranks which share a memory take, of one replica."""

    weights: int
    per_token: int
    per_window_token: int
    per_state: int

    @classmethod
    def of(cls, shards: list[Shard], args: ServerArgs, model: ModelConfig) -> Self:
        caches = [cache for shard in shards for cache in shard.caches(model)]
        scale = 2 if args.backend == "torch" and args.dtype == "float32" else 1
        full, window = (
            scale * sum(cache.bytes_per_token for cache in caches if cache.kind == kind)
            for kind in ("full", "window")
        )
        return cls(
            weights=sum(_weight_bytes(shard, args, model) for shard in shards),
            per_token=full or _TREE_BYTES_PER_TOKEN,
            per_window_token=window,
            per_state=sum(cache.state_bytes for cache in caches),
        )

    def cache_bytes(self, tokens: int, window_tokens: int, state_slots: int) -> int:
        paged = round_up(tokens) * self.per_token + round_up(window_tokens) * self.per_window_token
        return paged + state_slots * self.per_state


def shards_of(args: ServerArgs) -> list[Shard]:
    """One replica's, in the order in which they are dealt to the nodes."""
    tp, pp = args.tp_size, args.pp_size
    shards = (Shard(tp_rank, tp, pp_rank, pp) for pp_rank in range(pp) for tp_rank in range(tp))
    return sorted(shards, key=position_of)


def fullest(args: ServerArgs, model: ModelConfig) -> Footprint:
    """The most that any one machine holds of each thing, or on CUDA any one GPU."""
    shards = shards_of(args)
    together = 1 if args.device == "cuda" else len(shards) // args.nnodes
    groups = [
        Footprint.of(shards[first : first + together], args, model)
        for first in range(0, len(shards), together)
    ]
    return Footprint(*map(max, zip(*(vars(group).values() for group in groups), strict=True)))


def process_bytes(args: ServerArgs, model: ModelConfig) -> int:
    """All that is neither weights nor caches. A GPU's memory is given without it."""
    if args.device == "cuda":
        return 0
    ranks = args.num_local_ranks
    extra = (ranks - 1 + args.tokenizer_worker_num - 1) * _EXTRA_PROCESS_BYTES
    vocabulary = max(model.vocab_size - _USUAL_VOCABULARY, 0) * _BYTES_PER_FURTHER_TOKEN
    extra += (args.tokenizer_worker_num + args.dp_size) * vocabulary
    return _ENGINE_BYTES + extra + args.uses_torch * ranks * _TORCH_BYTES


def weight_type(args: ServerArgs, model: ModelConfig) -> str:
    if args.backend == "torch":
        return args.dtype
    is_gguf = "gguf_weight_bytes" in model.raw and args.load_format != "dummy"
    return args.quantization or ("GGUF" if is_gguf else model.dtype)


def _weight_bytes(shard: Shard, args: ServerArgs, model: ModelConfig) -> int:
    counts, kind = shard.parameters(model), weight_type(args, model)
    total = sum(vars(counts).values())
    if kind == "GGUF":
        whole = sum(vars(Shard().parameters(model)).values())
        return math.ceil(model.raw.size("gguf_weight_bytes") * total / whole)
    if kind in _BYTES_PER_WEIGHT:
        at_8_bits = (total - counts.dense) * _BYTES_PER_WEIGHT["int8"]
        return math.ceil(counts.dense * _BYTES_PER_WEIGHT[kind] + at_8_bits)
    return int(total * (4 if kind == "float32" else 2))
