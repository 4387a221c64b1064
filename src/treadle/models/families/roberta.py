"""RoBERTa and XLM-R: BERT whose positions are counted from after the padding token's id."""

from typing import ClassVar

from treadle.backends.interface import PoolingMode
from treadle.models.config import Dense, Settings
from treadle.models.encoder import two_layer_classifier
from treadle.models.families.bert import Bert, BertFamily


class Roberta(Bert):
    prefixes = ("roberta.", "")


class RobertaFamily(BertFamily):
    model_type = "roberta"
    decoder: ClassVar[type[Bert]] = Roberta
    defaults = BertFamily.defaults | {"vocab_size": 50265, "pad_token_id": 1}

    def complete(self, raw: Settings) -> None:
        raw["padding_position"] = unused = raw.size("pad_token_id", least=0)
        rows = raw.size("max_position_embeddings", least=unused + 2)
        raw["max_position_embeddings"] = rows - unused - 1

    def classifier(self, raw: Settings, labels: int) -> tuple[PoolingMode, tuple[Dense, ...]]:
        return two_layer_classifier(raw, "classifier.dense", "tanh", "classifier.out_proj", labels)


class XlmRobertaFamily(RobertaFamily):
    model_type = "xlm-roberta"
    defaults = RobertaFamily.defaults | {"vocab_size": 30522}
