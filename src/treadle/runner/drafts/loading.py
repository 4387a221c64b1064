"""Loading a draft model beside the one that it drafts for."""

from typing import cast

from treadle.args.server_args import ServerArgs
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.weight_cache import WeightCache
from treadle.backends.execution import Backend, Pools
from treadle.models.config import ModelConfig
from treadle.models.loader import model_builder
from treadle.planner.drafts import DraftModel
from treadle.runner.drafts.model import ModelDrafter

_STEP_UPKEEP = 0.02  # of a small model's step besides reading its weights, in the large one's steps


def load_draft_model(
    args: ServerArgs,
    small: DraftModel,
    large: Backend,
    large_config: ModelConfig,
    weight_cache: WeightCache | None,
) -> ModelDrafter:
    assert isinstance(large, CpuBackend) and args.threads and args.speculative_draft_model_path
    pools = Pools(args.num_pages, args.num_pages, kv_dtype=args.kv_cache_dtype)
    layers = small.config.layer_caches
    backend = CpuBackend(
        layers, pools, args.threads, small.quantization, weight_cache=weight_cache, beside=large
    )
    path = args.speculative_draft_model_path
    backend.load(model_builder(small.config, path, load_format=args.load_format))
    read = cast(int, large.describe()["weight_bytes"]) / large_config.expert_sparsity**0.5
    cost = small.weight_bytes / read + _STEP_UPKEEP
    return ModelDrafter(backend, large_config.vocab_size, small.config.max_context_length, cost)
