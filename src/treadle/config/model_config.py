"""What the rest of Treadle needs to know of a model, from its small files alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.config.model_files import read_json
from treadle.config.model_layers import LayerCache as LayerCache
from treadle.config.model_layers import LayerShape as LayerShape
from treadle.config.model_layers import head_dim, read_layers
from treadle.config.model_types import FULL, SLIDING, Settings, settle, without_nulls
from treadle.errors import ConfigError, ModelError

PAGE_SIZE = 16  # tokens per KV page
_ROPE_NUMBERS = {"rope_theta", "factor", "low_freq_factor", "high_freq_factor", "attention_factor"}
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelConfig:
    """A model's shape and defaults, with the differing spellings of `config.json` settled."""

    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    head_dim: int  # it may differ by layer: see `layers`
    layers: tuple[LayerShape, ...]
    gated_attention: bool
    gated_mlp: bool
    layer_input_size: int  # the width of each layer's own token embedding
    max_context_length: int
    norm_eps: float
    tied_embeddings: bool
    dtype: str
    rope: dict[str, dict[str, Any]]  # by layer type
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]  # temperature, top_k, top_p, min_p, repetition_penalty
    raw: Settings

    def is_outer_layer(self, index: int) -> bool:
        """Such layers' MLPs make huge activations, so their down projections keep 8 bits."""
        count = len(self.layers)
        return index < round(count / 8) or index >= count - count // 10

    @property
    def layer_caches(self) -> list[LayerCache]:
        return [layer.cache for layer in self.layers]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(cache.bytes_per_token for cache in self.layer_caches)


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

    def layers(self, config: ModelConfig) -> range:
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

    def caches(self, config: ModelConfig) -> list[LayerCache]:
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

    def parameters(self, config: ModelConfig) -> ParameterCounts:
        """The weights that this rank loads."""
        layers, dense, sensitive = self.layers(config), 0, 0
        for index in layers:
            layer = config.layers[index]
            heads, kv_heads = (len(own) for own in self.heads(layer))
            mixed = heads * (layer.cache.value_dim or layer.cache.head_dim)
            keys = 0 if layer.cache.kind == "shared" else 2 * kv_heads * layer.cache.head_dim
            gated = layer.cache.kind == "recurrent" or config.gated_attention
            sensitive += mixed * (1 + gated) + keys + layer.experts + 3 * config.layer_input_size
            dense += mixed
            if layer.mlp_size:
                width, keeps_down = len(self.split(layer.mlp_size)), config.is_outer_layer(index)
                dense += (2 + config.gated_mlp - keeps_down) * width
                sensitive += keeps_down * width
            if layer.experts:
                dense += 3 * layer.experts * len(self.split(layer.expert_size))
        has_table = self.is_first_stage or config.layer_input_size > 0
        tables = has_table + (self.is_last_stage and not (has_table and config.tied_embeddings))
        width = tables * config.hidden_size + len(layers) * config.layer_input_size
        embedding = len(self.split(config.vocab_size)) * width
        hidden = config.hidden_size
        return ParameterCounts(dense * hidden, sensitive * hidden, embedding)

    def check(self, config: ModelConfig) -> None:
        """Raise if any rank of this layout cannot work."""
        for stage in range(self.pp_size):
            replace(self, pp_rank=stage).parameters(config)


def _share(count: int, index: int, parts: int) -> range:
    size, larger = divmod(count, parts)
    return range(index * size + min(index, larger), (index + 1) * size + min(index + 1, larger))


def load_model_config(folder: Path) -> ModelConfig:
    """Read `config.json` and `generation_config.json`."""
    stored = read_json(folder / "config.json")
    generation = without_nulls(read_json(folder / "generation_config.json", optional=True))
    raw = settle(stored)
    rope = {layer_type: _rope_settings(raw, layer_type) for layer_type in (FULL, SLIDING)}
    max_context_length = _max_context_length(raw, Settings(rope[FULL]))
    layers = read_layers(raw, max_context_length)
    files = (generation, stored, raw.table("text_config"))
    eos_ids = [id_ for source in files for id_ in _eos_token_ids(source)] or _eos_token_ids(raw)
    return ModelConfig(
        architecture=raw["architecture"],
        model_type=raw["model_type"],
        vocab_size=raw.size("vocab_size"),
        hidden_size=raw.size("hidden_size"),
        num_layers=len(layers),
        head_dim=head_dim(raw),
        layers=layers,
        gated_attention=bool(raw.get("attn_output_gate")),
        gated_mlp=bool(raw.get("gated_mlp", True)),
        layer_input_size=raw.size("hidden_size_per_layer_input", 0, least=0),
        max_context_length=max_context_length,
        norm_eps=raw.number("rms_norm_eps", 1e-6),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        dtype=str(raw.get("dtype", raw.get("torch_dtype", "float32"))),
        rope=rope,
        eos_token_ids=tuple(dict.fromkeys(eos_ids)),
        sampling_defaults={key: generation[key] for key in _SAMPLING_KEYS if key in generation},
        raw=raw,
    )


def _rope_settings(raw: Settings, layer_type: str) -> dict[str, Any]:
    """Merge the spelling of transformers 4 into that of transformers 5."""
    given = Settings(raw.table("rope_scaling") or raw.table("rope_parameters"))
    rope = given.table(layer_type) if FULL in given or SLIDING in given else dict(given)
    kind = rope.pop("type", "default")
    rope.setdefault("rope_type", kind)
    rope.setdefault("rope_theta", raw.get("rope_theta", 10_000.0))
    rope.setdefault("partial_rotary_factor", raw.get("partial_rotary_factor", 1.0))
    if rope["rope_type"] in ("llama3", "yarn", "longrope"):
        key, longest = "original_max_position_embeddings", raw.size("max_position_embeddings", 2048)
        rope[key] = raw.size(key, rope.get(key, longest))
        rope.setdefault("factor", longest / rope[key])
    for name in rope.keys() & _ROPE_NUMBERS:
        if not Settings(rope).number(name):
            raise ModelError(f"{name} in config.json must be above 0")
    return rope


def _max_context_length(raw: Settings, rope: Settings) -> int:
    length = raw.size("max_position_embeddings", 2048)
    if rope["rope_type"] == "yarn":  # model cards say to add YaRN and leave the length as it is
        return max(length, int(rope["original_max_position_embeddings"] * rope.number("factor")))
    return length


def _eos_token_ids(source: dict[str, Any]) -> list[int]:
    given = source.get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if any(type(id_) is not int for id_ in ids):
        raise ModelError(f"the model's eos_token_id must be token ids, not {given!r}")
    return ids
