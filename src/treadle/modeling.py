"""What an architecture from outside is written with. `treadle.models` is internal."""

from treadle.models.blocks import MixtureOfExperts, Mlp, SelfAttention
from treadle.models.decoder import Decoder, PreNormLayer, Stream
from treadle.models.weights import Weights

__all__ = [
    "Decoder",
    "MixtureOfExperts",
    "Mlp",
    "PreNormLayer",
    "SelfAttention",
    "Stream",
    "Weights",
]
