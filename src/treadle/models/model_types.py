"""`config.json` in one spelling, with the values that transformers assumes for missing keys."""

from collections.abc import Callable
from typing import Any

from treadle.errors import ModelError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
_SHAPES = {
    "llama": (32000, 4096, 11008, 32, 32, None, None, 2048),
    "mistral": (32000, 4096, 14336, 32, 32, 8, None, 131072),
    "qwen2": (151936, 4096, 22016, 32, 32, 32, None, 32768),
    "qwen3": (151936, 4096, 22016, 32, 32, 32, 128, 32768),
    "qwen3_moe": (151936, 2048, 6144, 24, 32, 4, None, 32768),
    "qwen3_5": (248320, 4096, 12288, 32, 16, 4, 256, 32768),
    "qwen3_5_moe": (248320, 2048, None, 40, 16, 2, 256, 32768),
    "gemma3": (262208, 2304, 9216, 26, 8, 4, 256, 131072),
    "gemma4": (262144, 2304, 9216, 30, 8, 4, 256, 131072),
    "gemma4_unified": (262144, 2304, 9216, 30, 8, 4, 256, 262144),
    "phi3": (32064, 3072, 8192, 32, 32, None, None, 4096),
    "gpt2": (50257, 768, None, 12, 12, None, None, 1024),
}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN3_5 = {
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GEMMA = {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "eos_token_id": 1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"eos_token_id": 2},
    "mistral": {"eos_token_id": 2, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
    "gemma3": _GEMMA | {"sliding_window": 4096, "query_pre_attn_scalar": 256},
    "gemma4": _GEMMA
    | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
    | {"vocab_size_per_layer_input": 262144},
    "gemma4_unified": _GEMMA | {"sliding_window": 1024},
    "phi3": {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "eos_token_id": 32000},
    "gpt2": {"rms_norm_eps": 1e-5, "hidden_act": "gelu_new", "tie_word_embeddings": True}
    | {"eos_token_id": 50256},
}
_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "rms_norm_eps",
    "activation_function": "hidden_act",
    "hidden_activation": "hidden_act",
    "num_local_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
}
# For these, a null means "none" and only a missing key means the default.
_NULLABLE = ("sliding_window", "num_key_value_heads")


class Settings(dict[str, Any]):
    """The keys of `config.json`; of a multimodal model, those of its text part. None is null."""

    @property
    def name(self) -> str:
        return str(self.get("architecture") or self.get("model_type") or "this model")

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._required(key, default)
        if type(value) is not int or value < least:
            raise ModelError(f"{key} in config.json must be an integer from {least}, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise ModelError(f"{key} in config.json must be a number from 0, not {value!r}")
        return float(value)

    def table(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise ModelError(f"{key} in config.json must be an object, not {value!r}")
        return without_nulls(value)

    def sequence(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise ModelError(f"{key} in config.json must be a list, not {value!r}")
        return value

    def _required(self, key: str, default: object) -> Any:
        if key not in self and default is None:
            raise ModelError(f"{self.name} is not supported: config.json has no {key}")
        return self.get(key, default)


def family_of(model_type: str) -> str:
    """A multimodal model and its text part are one family."""
    return model_type.removesuffix("_text")


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def settle(stored: dict[str, Any]) -> Settings:
    outer = Settings(without_nulls(stored))
    family = family_of(str(outer.get("model_type", "")))
    text = stored["text_config"] if outer.table("text_config") else {}
    given = {k: v for k, v in (*stored.items(), *text.items()) if v is not None or k in _NULLABLE}
    given |= {usual: given[other] for other, usual in _SPELLINGS.items() if other in given}
    defaults = dict(zip(_SHAPE_KEYS, _SHAPES.get(family, ()), strict=False))
    settings = Settings(without_nulls(defaults | _DEFAULTS.get(family, {}) | given))
    settings["model_type"] = str(outer.get("model_type", ""))
    settings["architecture"] = str(next(iter(outer.sequence("architectures")), ""))
    if outer.get("tie_word_embeddings"):
        settings["tie_word_embeddings"] = True
    if not settings.get("use_sliding_window", True):
        settings.pop("sliding_window", None)
    if family in _RULES:
        _RULES[family](settings)
    everywhere = SLIDING if "sliding_window" in settings else FULL
    settings.setdefault("layer_types", [everywhere] * settings.size("num_hidden_layers"))
    return settings


def _full_every(settings: Settings, interval: int, between: str) -> None:
    numbers = range(1, settings.size("num_hidden_layers") + 1)
    settings.setdefault("layer_types", [between if n % interval else FULL for n in numbers])


def _llama(settings: Settings) -> None:
    settings["layer_types"] = [FULL] * settings.size("num_hidden_layers")


def _qwen(settings: Settings) -> None:
    if "sliding_window" in settings:
        first = settings.size("max_window_layers", 28, least=0)
        layers = range(settings.size("num_hidden_layers"))
        settings.setdefault("layer_types", [FULL if index < first else SLIDING for index in layers])


def _qwen3_5(settings: Settings) -> None:
    _full_every(settings, settings.size("full_attention_interval", 4), LINEAR)
    settings |= {"attn_output_gate": True, "norm_topk_prob": True}


def _gemma3(settings: Settings) -> None:
    _full_every(settings, settings.size("sliding_window_pattern", 6), SLIDING)
    ropes = Settings(settings.table("rope_parameters"))
    full = {"rope_theta": settings.get("rope_theta", 1e6)} | ropes.table(FULL)
    sliding = {"rope_theta": settings.get("rope_local_base_freq", 1e4)} | ropes.table(SLIDING)
    settings["rope_parameters"] = {FULL: full | settings.table("rope_scaling"), SLIDING: sliding}
    settings.pop("rope_scaling", None)


def _gemma4(settings: Settings) -> None:
    _full_every(settings, 6, SLIDING)
    settings["layer_types"] = types = [*settings.sequence("layer_types")[:-1], FULL]
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    settings.setdefault("rope_parameters", {FULL: full, SLIDING: {"rope_theta": 1e4}})
    wide = {"head_dim": settings.get("global_head_dim", 512)}
    if settings.get("attention_k_eq_v"):
        wide["num_key_value_heads"] = settings.get("num_global_key_value_heads")
    changes = {str(index): wide for index, kind in enumerate(types) if kind == FULL}
    settings.setdefault("per_layer_config", changes)
    if settings.get("enable_moe_block"):
        settings["shared_expert_intermediate_size"] = settings["intermediate_size"]
    else:
        settings.pop("num_experts", None)


def _phi3(settings: Settings) -> None:
    for key in ("rope_scaling", "rope_parameters"):
        rope = settings.table(key)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # early names of longrope
            settings[key] = rope | {"rope_type": "longrope"}


def _gpt2(settings: Settings) -> None:
    settings.setdefault("intermediate_size", 4 * settings.size("hidden_size"))
    settings["gated_mlp"] = False


_RULES: dict[str, Callable[[Settings], None]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
