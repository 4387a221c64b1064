"""The architectures that Treadle can run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.errors import ModelError
from treadle.models.decoder import Decoder
from treadle.models.gemma import Gemma3, Gemma4
from treadle.models.gpt2 import Gpt2
from treadle.models.llama import Llama, Phi3, Qwen2, Qwen3
from treadle.models.model_config import ModelConfig
from treadle.models.model_types import family_of
from treadle.models.qwen3_5 import Qwen3_5

ENTRY_POINT_GROUP = "treadle.models"
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_BUILT_IN: dict[str, type[Decoder]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5,
    "qwen3_moe": Qwen3,
}
_registered: dict[str, type[Decoder]] = {}


def register_model(model_type: str, architecture: type[Decoder]) -> None:
    """Run models whose `config.json` has this `model_type` with this subclass of `Decoder`.

    Call it before starting an engine. It may replace a built-in architecture.
    """
    if not isinstance(model_type, str):
        raise ModelError(f"register_model takes the model_type first, not {model_type!r}")
    _registered[family_of(model_type)] = _checked(architecture, model_type)


def with_registered_models(hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap what a child process will run, so that it knows the models registered in this one."""
    return partial(_register_and_run, dict(_registered), hook) if _registered else hook


def check_supported(config: ModelConfig) -> type[Decoder]:
    """Return the model's architecture, or raise `ModelError`. No weights are needed."""
    family = family_of(config.model_type)
    architecture = _registered.get(family) or _BUILT_IN.get(family) or _installed(family)
    if not architecture or (config.architecture and not config.architecture.endswith(_GENERATING)):
        raise ModelError(
            f"{config.raw.name} is not supported; Treadle runs causal language models "
            f"of the types: {', '.join(_BUILT_IN | _registered)}"
        )
    if "quantization_config" in config.raw:
        method = config.raw.table("quantization_config").get("quant_method", "an unnamed method")
        raise ModelError(
            f"checkpoints that are already quantized (here with {method}) are not supported: "
            "use the 16-bit one with --quantization, or a GGUF file"
        )
    architecture.check(config)
    return architecture


def _register_and_run(
    registered: dict[str, type[Decoder]], hook: Callable[..., None], *arguments: object
) -> None:
    _registered.update(registered)
    hook(*arguments)


def _installed(family: str) -> type[Decoder] | None:
    from importlib.metadata import entry_points  # slow, and built-in models do not need it

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if family_of(entry.name) == family:
            try:
                return _checked(entry.load(), entry.name)
            except (ImportError, AttributeError) as error:
                raise ModelError(f"cannot load {entry.value} for {entry.name}: {error}") from None
    return None


def _checked(architecture: Any, model_type: str) -> type[Decoder]:
    if not (isinstance(architecture, type) and issubclass(architecture, Decoder)):
        raise ModelError(f"the architecture for {model_type} must be a subclass of Decoder")
    return architecture
