"""DistilBERT: BERT under other names, with no token types."""

from typing import ClassVar

from treadle.backends.interface import PoolingMode
from treadle.models.config import Dense, Settings
from treadle.models.encoder import two_layer_classifier
from treadle.models.families.bert import Bert, BertFamily


class DistilBert(Bert):
    prefixes = ("distilbert.", "")
    layers_name = "transformer.layer"
    attention_names = ("q_lin", "k_lin", "v_lin", "out_lin")
    mlp_names = ("ffn.lin1", "ffn.lin2")
    norm_names = ("sa_layer_norm", "output_layer_norm")


class DistilBertFamily(BertFamily):
    model_type, decoder = "distilbert", DistilBert
    defaults = BertFamily.defaults | {"num_hidden_layers": 6}
    spellings: ClassVar = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    }

    def complete(self, raw: Settings) -> None:
        raw["type_vocab_size"] = 0

    def classifier(self, raw: Settings, labels: int) -> tuple[PoolingMode, tuple[Dense, ...]]:
        return two_layer_classifier(raw, "pre_classifier", "relu", "classifier", labels)
