"""What the rest of Treadle needs to know of a model."""

from dataclasses import dataclass
from typing import Any

from treadle.backends.layer_cache import LayerCache
from treadle.models.settings import FULL, Settings


@dataclass(frozen=True)
class LayerShape:
    """One layer of the whole model."""

    cache: LayerCache
    heads: int  # of queries; of values in a recurrent layer
    mlp_size: int  # of the MLP that every token passes; 0 if there is none
    experts: int = 0
    expert_size: int = 0
    layer_type: str = FULL  # as `config.json` calls it
    input_size: int = 0  # the width of its own token embedding, if it has one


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
