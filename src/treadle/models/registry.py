"""The architectures that Treadle can run."""

from typing import Protocol

from treadle.backends.interface import Model
from treadle.config.model_config import ModelConfig
from treadle.errors import ModelError
from treadle.models.llama import Llama
from treadle.models.weights import Weights


class Architecture(Protocol):
    def check(self, config: ModelConfig) -> None:
        """Refuse settings that would change the maths and are not implemented."""

    def __call__(self, config: ModelConfig, weights: Weights) -> Model: ...


_BY_MODEL_TYPE: dict[str, Architecture] = {"llama": Llama}


def check_supported(config: ModelConfig) -> Architecture:
    """Return the model's architecture, or raise `ModelError`. No weights are needed."""
    is_language_model = not config.architecture or config.architecture.endswith("ForCausalLM")
    if config.model_type not in _BY_MODEL_TYPE or not is_language_model:
        raise ModelError(
            f"{config.architecture or config.model_type or 'this model'} is not supported; "
            f"Treadle runs causal language models of the types: {', '.join(_BY_MODEL_TYPE)}"
        )
    if "quantization_config" in config.raw:
        raise ModelError(
            "checkpoints that are already quantized are not supported: "
            "use the 16-bit one with --quantization"
        )
    if config.num_heads % config.num_kv_heads:
        raise ModelError("num_attention_heads must be a multiple of num_key_value_heads")
    architecture = _BY_MODEL_TYPE[config.model_type]
    architecture.check(config)
    return architecture
