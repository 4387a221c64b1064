"""What the rest of Treadle needs to know of a model, from its small files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.backends.layer_cache import LayerCache
from treadle.checkpoint.json_file import read_json
from treadle.errors import ModelError
from treadle.models.model_layers import LayerShape as LayerShape
from treadle.models.model_layers import head_dim, read_layers
from treadle.models.model_types import FULL, SLIDING, Settings, settle, without_nulls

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
    def expert_sparsity(self) -> int:
        """Of how many tokens one reaches a given expert. It is 1 for a dense model."""
        experts = max(layer.experts for layer in self.layers)
        return experts // self.raw.size("num_experts_per_tok") if experts else 1

    @property
    def layer_caches(self) -> list[LayerCache]:
        return [layer.cache for layer in self.layers]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(cache.bytes_per_token for cache in self.layer_caches)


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
