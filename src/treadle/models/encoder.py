"""What BERT and its relatives share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from treadle.backends.interface import Activation, Norm, PoolingMode
from treadle.checkpoint.gguf.header import Header
from treadle.errors import ModelError
from treadle.models.config import Dense, ModelConfig, Settings
from treadle.models.decoder import Block, Decoder, Stream
from treadle.models.family import Family
from treadle.models.gguf_format import GgufFormat
from treadle.models.weights import Weights, activation_of


@dataclass(frozen=True)
class PostNormLayer:
    """Each of two blocks adds to the stream, which is then replaced by its norm."""

    mixer: Block
    mixer_norm: Norm
    mlp: Block
    mlp_norm: Norm

    def __call__(self, stream: Stream) -> None:
        for block, norm in ((self.mixer, self.mixer_norm), (self.mlp, self.mlp_norm)):
            stream.add(block(stream, stream.read()))
            stream.normalize(norm)


class Encoder(Decoder):
    """One rank's part of a model whose tokens all see each other."""

    sized_by_layer_shape = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        activation_of(config)
        if config.raw.get("is_decoder"):
            raise ModelError(f"is_decoder in config.json is not supported for {config.model_type}")

    def final_norm(self, weights: Weights) -> Norm | None:
        return None


class EncoderFamily(Family):
    other_architectures = ("ForMaskedLM", "ForPreTraining")

    def sees_ahead(self, raw: Settings) -> bool:
        return True


class EncoderGguf(GgufFormat):
    spellings: ClassVar = {"attention.layer_norm_epsilon": "attention.layer_norm_rms_epsilon"}

    def settings(self, header: Header) -> dict[str, Any]:
        if header.own("attention.causal", bool, False):
            raise header.error(f"is a causal {header.architecture} model, which is not supported")
        return super().settings(header)


def two_layer_classifier(
    raw: Settings, inner: str, activation: Activation, outer: str, labels: int
) -> tuple[PoolingMode, tuple[Dense, ...]]:
    hidden = raw.size("hidden_size")
    return "cls", (Dense(inner, hidden, hidden, True, activation), Dense(outer, hidden, labels))
