"""The shape of each layer of a model, and what it keeps between steps."""

from dataclasses import dataclass, replace

from treadle.backends.layer_cache import LayerCache
from treadle.errors import ModelError
from treadle.models.model_types import FULL, LINEAR, SLIDING, Settings


@dataclass(frozen=True)
class LayerShape:
    """One layer of the whole model."""

    cache: LayerCache
    heads: int  # of queries; of values in a recurrent layer
    mlp_size: int  # of the MLP that every token passes; 0 if there is none
    experts: int = 0
    expert_size: int = 0
    layer_type: str = FULL  # as `config.json` calls it


def read_layers(settings: Settings, max_context_length: int) -> tuple[LayerShape, ...]:
    count, types = settings.size("num_hidden_layers"), settings.sequence("layer_types")
    if len(types) < count:
        raise ModelError(f"layer_types in config.json names {len(types)} of {count} layers")
    first_shared = count - settings.size("num_kv_shared_layers", 0, least=0)
    layers: list[LayerShape] = []
    for index, layer_type in enumerate(types[:count]):
        own = _layer_settings(settings, index)
        cache, heads = _cache_and_heads(own, layer_type, max_context_length)
        if heads % cache.kv_heads:
            raise ModelError(f"config.json has {heads} heads, no multiple of its key heads")
        mlp_size, experts, expert_size = _mlp_sizes(own, index)
        if index >= first_shared:
            sources = [at for at in range(first_shared) if types[at] == layer_type]
            if not sources:
                raise ModelError(f"num_kv_shared_layers leaves no {layer_type} layer to share")
            cache = replace(layers[sources[-1]].cache, kind="shared", source=sources[-1])
            mlp_size *= 2 if settings.get("use_double_wide_mlp") else 1
        layers.append(LayerShape(cache, heads, mlp_size, experts, expert_size, layer_type))
    return tuple(layers)


def head_dim(settings: Settings) -> int:
    even_share = settings.size("hidden_size") // settings.size("num_attention_heads")
    return settings.size("head_dim", even_share)


def _layer_settings(settings: Settings, index: int) -> Settings:
    by_layer = settings.table("per_layer_config")
    key = next((key for key in by_layer if key.isdecimal() and int(key) == index), "")
    changes = Settings(by_layer).table(key)
    if others := changes.keys() - {"head_dim", "num_key_value_heads"}:
        raise ModelError(f"per_layer_config in config.json cannot change {min(others)}")
    return Settings(settings | changes)


def _cache_and_heads(
    settings: Settings, layer_type: str, max_context_length: int
) -> tuple[LayerCache, int]:
    size = settings.size
    if layer_type == LINEAR:
        heads = size("linear_num_value_heads")
        keys = LayerCache("recurrent", size("linear_num_key_heads"), size("linear_key_head_dim"))
        value_dim, taps = size("linear_value_head_dim"), size("linear_conv_kernel_dim")
        return replace(keys, value_heads=heads, value_dim=value_dim, conv_taps=taps), heads
    if layer_type not in (FULL, SLIDING):
        raise ModelError(f"{settings.name} is not supported: it has {layer_type!r} layers")
    heads = size("num_attention_heads")
    cache = LayerCache("full", size("num_key_value_heads", heads), head_dim(settings))
    if layer_type == SLIDING and size("sliding_window") < max_context_length:
        cache = replace(cache, kind="window", window=size("sliding_window"))
    return cache, heads


def _mlp_sizes(settings: Settings, index: int) -> tuple[int, int, int]:
    """The width of the plain MLP, the number of experts and their width."""
    size = settings.size
    experts = size("num_experts", 0, least=0)
    between = (index + 1) % size("decoder_sparse_step", 1)
    if not experts or between or index in settings.sequence("mlp_only_layers"):
        return size("intermediate_size"), 0, 0
    if size("num_experts_per_tok") > experts:
        raise ModelError(f"num_experts_per_tok in config.json exceeds the {experts} experts")
    expert_size = size("moe_intermediate_size", settings.get("intermediate_size"))
    return size("shared_expert_intermediate_size", 0, least=0), experts, expert_size
