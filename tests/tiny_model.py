"""A tiny random Llama with a real tokenizer, written without torch."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np

from treadle.checkpoint.model_files import fetch_metadata

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}


def write_tiny_model(folder, seed=0, **config_overrides):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(fetch_metadata(REAL_MODEL) / name, folder / name)
    write_safetensors(folder / "model.safetensors", random_tensors(config, seed), config["dtype"])
    return folder


def random_tensors(config, seed=0):
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    tensors = {}

    def linear(name, rows, columns, gain=1.0, bias=False):
        values = random.standard_normal((rows, columns), dtype=np.float32)
        tensors[f"{name}.weight"] = values * np.float32(gain / columns**0.5)
        if bias:
            tensors[f"{name}.bias"] = random.normal(0, 0.2, rows)

    def norm(name):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, hidden)

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    norm("model.norm")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        bias = config.get("attention_bias", False)
        linear(f"{layer}.self_attn.q_proj", queries, hidden, gain=2, bias=bias)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, bias=bias)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, bias=bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, bias=bias)
        bias = config.get("mlp_bias", False)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, bias=bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, bias=bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, bias=bias)
    return tensors


def write_safetensors(path, tensors, dtype="bfloat16"):
    header, blobs, offset = {}, [], 0
    for name, values in tensors.items():
        if dtype == "bfloat16":
            stored = (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
        else:
            stored = values.astype(dtype)
        header[name] = {
            "dtype": {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[dtype],
            "shape": values.shape,
            "data_offsets": [offset, offset + stored.nbytes],
        }
        offset += stored.nbytes
        blobs.append(stored)
    encoded = json.dumps(header).encode()
    with Path(path).open("wb") as file:
        file.writelines([struct.pack("<Q", len(encoded)), encoded, *blobs])
