"""What the rest of Treadle needs to know of a model, from its small files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.config.model_files import read_json
from treadle.errors import ModelError

PAGE_SIZE = 16  # tokens per KV page
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps per token. `kind` decides from where a cached prefix can resume."""

    kind: Literal["full"]
    kv_heads: int
    head_dim: int

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * 2  # K and V, 16 bits each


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

    @property
    def layer_caches(self) -> list[LayerCache]:
        return [LayerCache("full", self.num_kv_heads, self.head_dim)] * self.num_layers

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
