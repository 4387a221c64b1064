"""MPNet: RoBERTa with no token types, and one bias by distance on the scores of all layers."""

import math
from typing import Any

from treadle.models.config import Settings
from treadle.models.families.bert import Bert
from treadle.models.families.roberta import RobertaFamily
from treadle.models.weights import Weights

_BUCKETS, _EXACT, _FARTHEST = 32, 8, 128


def _bucket(behind: int) -> int:
    """Near keys have one each, far ones share, and the upper half are for keys that follow."""
    size = abs(behind)
    if size >= _EXACT:
        size = min(_EXACT + int(math.log2(size / _EXACT) * 2), _BUCKETS // 2 - 1)
    return size + _BUCKETS // 2 * (behind < 0)


class MpNet(Bert):
    prefixes = ("mpnet.", "")
    attention_names = ("attn.q", "attn.k", "attn.v", "attn.o")
    norm_names = ("attention.LayerNorm", "output.LayerNorm")

    def attention_options(self, weights: Weights) -> dict[str, Any]:
        count, own = weights.layer.heads, weights.shard.heads(weights.layer)[0]
        table = self.weights.values("encoder.relative_attention_bias.weight", _BUCKETS, count)
        buckets = [_bucket(behind) for behind in range(-_FARTHEST, _FARTHEST + 1)]
        biases = (table[bucket * count + head] for head in own for bucket in buckets)
        return {"distance_biases": weights.vector(biases)}


class MpNetFamily(RobertaFamily):
    model_type, decoder = "mpnet", MpNet
    defaults = RobertaFamily.defaults | {"vocab_size": 30527}

    def complete(self, raw: Settings) -> None:
        raw |= {"pad_token_id": 1, "type_vocab_size": 0}  # whatever config.json says
        super().complete(raw)
