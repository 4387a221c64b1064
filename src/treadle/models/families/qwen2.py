"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in its later layers."""

from treadle.models.blocks import SelfAttention
from treadle.models.config import FULL, SLIDING, Settings
from treadle.models.decoder import Block
from treadle.models.families.llama import Llama
from treadle.models.family import Family, shape
from treadle.models.gguf_format import ATTENTION, MLP, NORMS, QKV, GgufFormat, biases
from treadle.models.weights import Weights


class Qwen2(Llama):
    def mixer(self, weights: Weights) -> Block:
        return SelfAttention.load(weights.under("self_attn"), bias=True, output_bias=False)


class Qwen2Family(Family):
    model_type, decoder = "qwen2", Qwen2
    defaults = shape(vocab=151936, hidden=4096, mlp=22016, layers=32, heads=32, context=32768)
    defaults |= {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096}
    gguf = GgufFormat(
        "qwen2", architecture="Qwen2ForCausalLM", layer=ATTENTION | NORMS | MLP | biases(QKV)
    )

    def complete(self, raw: Settings) -> None:
        if "sliding_window" in raw:
            first = raw.size("max_window_layers", 28, least=0)
            layers = range(raw.size("num_hidden_layers"))
            raw.setdefault("layer_types", [FULL if index < first else SLIDING for index in layers])
