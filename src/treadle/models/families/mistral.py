"""Mistral: Llama with a window in every layer. Its GGUF files call themselves llama."""

from treadle.models.families.llama import Llama
from treadle.models.family import Family, shape


class MistralFamily(Family):
    model_type, decoder = "mistral", Llama
    defaults = shape(vocab=32000, hidden=4096, mlp=14336, layers=32, heads=32, context=131072)
    defaults |= {"num_key_value_heads": 8, "sliding_window": 4096, "eos_token_id": 2}
