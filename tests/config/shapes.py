"""Model folders with nothing but `config.json`, which is all that planning needs."""

import json

QWEN_1_5B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def write_shape(folder, **changes):
    (folder / "config.json").write_text(json.dumps(QWEN_1_5B | changes))
    return folder
