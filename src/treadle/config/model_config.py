"""What the rest of Treadle needs to know of a model, from its small files alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from treadle.config.model_files import read_json
from treadle.errors import ConfigError, ModelError

PAGE_SIZE = 16  # tokens per KV page
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps. `kind` decides from where a cached prefix can resume.

    A "shared" layer keeps nothing, and repeats the heads, width and window of its source.
    In a "recurrent" one, `kv_heads` and `head_dim` describe the keys.
    """

    kind: Literal["full", "window", "recurrent", "shared"]
    kv_heads: int
    head_dim: int
    window: int = 0  # the positions that a token sees, its own included; 0 is all
    source: int = -1  # "shared": the index of the layer that it reads, in the same list
    value_heads: int = 0  # these three are for "recurrent"
    value_dim: int = 0
    conv_taps: int = 0

    @property
    def bytes_per_token(self) -> int:
        if self.kind in ("recurrent", "shared"):
            return 0
        return 2 * self.kv_heads * self.head_dim * 2  # K and V, 16 bits each

    @property
    def conv_columns(self) -> int:
        return 2 * self.kv_heads * self.head_dim + self.value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        """One request's fp32 state: a matrix for each value head, and the convolution's tail."""
        if self.kind != "recurrent":
            return 0
        matrices = self.value_heads * self.head_dim * self.value_dim
        return 4 * (matrices + (self.conv_taps - 1) * self.conv_columns)


@dataclass(frozen=True)
class LayerShape:
    """One layer of the whole model."""

    cache: LayerCache
    heads: int  # of queries; of values in a recurrent layer
    mlp_size: int  # of the MLP that every token passes; 0 if there is none
    experts: int = 0
    expert_size: int = 0


@dataclass(frozen=True)
class ParameterCounts:
    """Weights by how they are packed. Norms and biases are too few to count."""

    dense: int  # quantized as asked
    sensitive: int  # kept at 8 bits or more
    embedding: int  # tables and the head, also kept at 8 bits or more


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds. A layout that cannot work is a `ConfigError`."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def layers(self, config: "ModelConfig") -> range:
        """An even share of the layers, but those that share a cache stay in one stage."""
        caches = config.layer_caches
        count = len(caches)
        cuts = [at for at in range(1, count) if not any(0 <= c.source < at for c in caches[at:])]
        if len(cuts) + 1 < self.pp_size:
            raise ConfigError(f"--pp-size can be at most {len(cuts) + 1} for this model's layers")
        edges = [0]
        for stages_left in range(self.pp_size - 1, 0, -1):
            even = edges[-1] + (count - edges[-1]) / (stages_left + 1)
            usable = [at for at in cuts[: len(cuts) + 1 - stages_left] if at > edges[-1]]
            edges.append(min((abs(at - even), -at, at) for at in usable)[2])
        return range(*[*edges, count][self.pp_rank : self.pp_rank + 2])

    def heads(self, layer: LayerShape) -> tuple[range, range]:
        """This rank's query heads and KV heads. With too few KV heads, ranks hold copies."""
        kv_heads = layer.cache.kv_heads
        group = layer.heads // kv_heads
        if self.tp_size > layer.heads:
            raise ConfigError(f"--tp-size can be at most {layer.heads}, the model's head count")
        if self.tp_size <= kv_heads:
            own = _share(kv_heads, self.tp_rank, self.tp_size)
            return range(own.start * group, own.stop * group), own
        teams = [_share(self.tp_size, head, kv_heads) for head in range(kv_heads)]
        head, team = next((head, team) for head, team in enumerate(teams) if self.tp_rank in team)
        own = _share(group, self.tp_rank - team.start, len(team))
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def split(self, size: int) -> range:
        """This rank's share of a width, cut between quantization blocks where that is even."""
        if self.tp_size > size:
            raise ConfigError(f"--tp-size can be at most {size}, the width of one of the layers")
        unit = next((u for u in (256, 32) if size % u == 0 and size >= 8 * u * self.tp_size), 1)
        if unit == 1 and size % (32 * self.tp_size) and size >= 32 * self.tp_size:
            unit = 32
        own = _share(-(-size // unit), self.tp_rank, self.tp_size)
        return range(own.start * unit, min(own.stop * unit, size))

    def caches(self, config: "ModelConfig") -> list[LayerCache]:
        """The caches of this rank's layers. The `layer` of an op is an index into this list."""
        layers, caches = self.layers(config), []
        for layer in config.layers[layers.start : layers.stop]:
            heads, kv_heads = self.heads(layer)
            cache = replace(layer.cache, kv_heads=len(kv_heads))
            if cache.kind == "shared":
                cache = replace(cache, source=cache.source - layers.start)
            elif cache.kind == "recurrent":
                cache = replace(cache, value_heads=len(heads))
            caches.append(cache)
        return caches

    def parameters(self, config: "ModelConfig") -> ParameterCounts:
        """The weights that this rank loads."""
        layers, dense, sensitive = self.layers(config), 0, 0
        for layer in config.layers[layers.start : layers.stop]:
            heads, kv_heads = (len(own) for own in self.heads(layer))
            mixed = heads * (layer.cache.value_dim or layer.cache.head_dim)
            keys = 0 if layer.cache.kind == "shared" else 2 * kv_heads * layer.cache.head_dim
            gated = layer.cache.kind == "recurrent" or config.gated_attention
            sensitive += mixed * (1 + gated) + keys + layer.experts + 3 * config.layer_input_size
            dense += mixed
            if layer.mlp_size:
                dense += (2 + config.gated_mlp) * len(self.split(layer.mlp_size))
            if layer.experts:
                dense += 3 * layer.experts * len(self.split(layer.expert_size))
        has_table = self.is_first_stage or config.layer_input_size > 0
        tables = has_table + (self.is_last_stage and not (has_table and config.tied_embeddings))
        width = tables * config.hidden_size + len(layers) * config.layer_input_size
        embedding = len(self.split(config.vocab_size)) * width
        hidden = config.hidden_size
        return ParameterCounts(dense * hidden, sensitive * hidden, embedding)

    def check(self, config: "ModelConfig") -> None:
        """Raise if any rank of this layout cannot work."""
        for stage in range(self.pp_size):
            replace(self, pp_rank=stage).parameters(config)


def _share(count: int, index: int, parts: int) -> range:
    size, larger = divmod(count, parts)
    return range(index * size + min(index, larger), (index + 1) * size + min(index + 1, larger))


@dataclass(frozen=True)
class ModelConfig:
    """A model's shape and defaults, with the differing spellings of `config.json` settled."""

    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_context_length: int
    norm_eps: float
    tied_embeddings: bool
    dtype: str
    rope: dict[str, Any]
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]  # temperature, top_k, top_p, min_p, repetition_penalty
    raw: dict[str, Any]
    gated_attention: bool = False
    gated_mlp: bool = True
    layer_input_size: int = 0  # the width of each layer's own token embedding

    @property
    def layers(self) -> tuple[LayerShape, ...]:
        cache = LayerCache("full", self.num_kv_heads, self.head_dim)
        return (LayerShape(cache, self.num_heads, self.intermediate_size),) * self.num_layers

    @property
    def layer_caches(self) -> list[LayerCache]:
        return [layer.cache for layer in self.layers]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(cache.bytes_per_token for cache in self.layer_caches)


def load_model_config(folder: Path) -> ModelConfig:
    """Read `config.json` and `generation_config.json`. A null counts as a missing key."""
    raw = _without_nulls(read_json(folder / "config.json"))
    generation = _without_nulls(read_json(folder / "generation_config.json", optional=True))
    architecture = next(iter(raw.get("architectures", [])), "")
    model_type = raw.get("model_type", "")

    def size(key: str, default: int | None = None) -> int:
        value = raw.get(key, default)
        if value is None:
            raise ModelError(f"{architecture or folder} is not supported: config.json has no {key}")
        if type(value) is not int or value <= 0:
            raise ModelError(f"{key} in config.json must be a positive integer, not {value!r}")
        return value

    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    eos_ids = _as_list(generation.get("eos_token_id", [])) + _as_list(raw.get("eos_token_id", []))
    return ModelConfig(
        architecture=architecture,
        model_type=model_type,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", num_heads),
        head_dim=size("head_dim", hidden_size // num_heads),
        max_context_length=size("max_position_embeddings", 2048),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        dtype=raw.get("dtype", raw.get("torch_dtype", "float32")),
        rope=_rope_settings(raw),
        eos_token_ids=tuple(dict.fromkeys(eos_ids)),
        sampling_defaults={key: generation[key] for key in _SAMPLING_KEYS if key in generation},
        raw=raw,
    )


def _rope_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """Merge the spelling of transformers 4 into that of transformers 5."""
    rope = _without_nulls(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    rope = _without_nulls(rope.get("full_attention", rope))
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", raw.get("rope_theta", 10_000.0))
    rope.setdefault("partial_rotary_factor", raw.get("partial_rotary_factor", 1.0))
    return rope


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _as_list(ids: int | list[int]) -> list[int]:
    return ids if isinstance(ids, list) else [ids]
