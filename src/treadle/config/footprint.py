"""How much memory a model and the processes around it take, from `config.json` alone."""

import math

from treadle.config.model_config import ModelConfig
from treadle.config.server_args import ServerArgs

MIB = 2**20
GIB = 2**30
_BYTES_PER_WEIGHT = {"int8": 1.04, "int4": 0.62}  # scales included
_ENGINE_BYTES = 350 * MIB  # one process of each kind, with the runner's working memory
_EXTRA_PROCESS_BYTES = 150 * MIB


def weight_bytes(model: ModelConfig, quantization: str | None) -> int:
    """The packed weights of one replica."""
    attention = 2 * (model.num_heads + model.num_kv_heads) * model.head_dim
    layers = model.num_layers * model.hidden_size * (attention + 3 * model.intermediate_size)
    vocabulary = model.vocab_size * model.hidden_size * (1 if model.tied_embeddings else 2)
    if quantization is None:
        return (layers + vocabulary) * (4 if model.dtype == "float32" else 2)
    # The embeddings and the head stay at 8 bits.
    packed = layers * _BYTES_PER_WEIGHT[quantization] + vocabulary * _BYTES_PER_WEIGHT["int8"]
    return math.ceil(packed)


def kv_bytes_per_token(model: ModelConfig, tp_size: int) -> int:
    """Over all ranks of one replica. Ranks beyond the number of KV heads hold copies."""
    return sum(
        cache.bytes_per_token // cache.kv_heads * max(cache.kv_heads, tp_size)
        for cache in model.layer_caches
    )


def process_bytes(args: ServerArgs) -> int:
    """All that is neither weights nor KV."""
    schedulers = args.tp_size * args.pp_size * args.dp_size
    return _ENGINE_BYTES + (schedulers - 1 + args.tokenizer_worker_num - 1) * _EXTRA_PROCESS_BYTES


def format_bytes(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"
