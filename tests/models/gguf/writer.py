"""Tiny GGUF files, written by the gguf package as llama.cpp's converter would write them."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from treadle.args.server_args import ServerArgs
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import ModelError
from treadle.models.model_config import fetch_supported_config
from treadle.planner.footprint import fullest

VOCABULARY = 203
SHAPE = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 256,
    "feed_forward_length": 512,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 500.0,
}
LETTERS = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 33 + VOCABULARY - 4))],
    "token_type": [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[1] * (VOCABULARY - 3)],
}
# Where a block has its f16 scale and its f16 offset, and the offset that centres its values.
_FIELDS = {
    "Q8_0": (0,),
    "Q4_0": (0,),
    "Q5_0": (0,),
    "Q4_1": (0, 2, -7.5),
    "Q5_1": (0, 2, -15.5),
    "Q2_K": (80, 82, 1.5),
    "Q3_K": (108,),
    "Q4_K": (0, 2, 7.5),
    "Q5_K": (0, 2, 15.5),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S"), (0,)),
    "IQ1_S": (0,),
    "IQ1_M": (0,),
}
BLOCK_TYPES = [*_FIELDS, "MXFP4"]


def random_matrix(random, kind, *shape):
    """Its stored form. The package cannot make K-quants, so all blocks get random codes."""
    spread = shape[-1] ** -0.5
    if kind not in _FIELDS:
        return gguf.quantize(random.normal(0, spread, shape).astype(np.float32), Type[kind])
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    scales = random.uniform(0.5, 1.5, len(blocks)) * random.choice([-1, 1], len(blocks))
    scale_at, *offset = _FIELDS[kind]
    if kind == "TQ2_0":  # it has only three of the four codes
        blocks &= ~((blocks & 0xAA) >> 1)
    for _ in range(2):  # the first round shows how large the values come out
        if kind == "IQ1_M":  # its scale is the top nibbles of its last four words
            nibbles = np.float16(scales).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        else:
            blocks.view(np.float16)[:, scale_at // 2] = scales
        if offset:
            blocks.view(np.float16)[:, offset[0] // 2] = scales * offset[1]
        scales = scales * spread / gguf.dequantize(blocks, Type[kind]).std()
    return blocks.reshape(*shape[:-1], -1)


def random_tensors(architecture="llama", kind_of=lambda name: "Q8_0", keys=SHAPE, biases=()):
    """`(stored, type)` by GGUF name, with q and k in Hugging Face's order."""
    random, tensors = np.random.default_rng(0), {}
    hidden, heads = keys["embedding_length"], keys["attention.head_count"]
    width = keys.get("attention.key_length", hidden // heads)
    queries, kv = heads * width, keys["attention.head_count_kv"] * width

    def matrix(name, *shape):
        kind = "F32" if name.endswith("ffn_gate_inp") else kind_of(name)
        tensors[f"{name}.weight"] = random_matrix(random, kind, *shape), kind
        if name.endswith(biases):
            tensors[f"{name}.bias"] = random.normal(0, 0.3, shape[0]).astype(np.float32), "F32"

    def norm(name, size=hidden):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, size).astype(np.float32), "F32"

    matrix("token_embd", keys.get("vocab_size", VOCABULARY), hidden)
    matrix("output", keys.get("vocab_size", VOCABULARY), hidden)
    norm("output_norm")
    for layer in (f"blk.{index}." for index in range(keys["block_count"])):
        norm(layer + "attn_norm")
        norm(layer + "ffn_norm")
        for name, rows in (("q", queries), ("k", kv), ("v", kv)):
            matrix(f"{layer}attn_{name}", rows, hidden)
        matrix(layer + "attn_output", hidden, queries)
        if architecture.startswith("qwen3"):
            norm(layer + "attn_q_norm", width)
            norm(layer + "attn_k_norm", width)
        stack, suffix, inner = (), "", keys["feed_forward_length"]
        if experts := keys.get("expert_count"):
            stack, suffix, inner = (experts,), "_exps", keys["expert_feed_forward_length"]
            matrix(layer + "ffn_gate_inp", experts, hidden)
        matrix(f"{layer}ffn_gate{suffix}", *stack, inner, hidden)
        matrix(f"{layer}ffn_up{suffix}", *stack, inner, hidden)
        matrix(f"{layer}ffn_down{suffix}", *stack, hidden, inner)
    return tensors


def write_gguf(
    path, architecture="llama", keys=SHAPE, tensors=None, vocabulary=LETTERS, more=None, **options
):
    """`more` has keys by their whole name. Return the first file."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    values = {f"{architecture}.{key}": value for key, value in keys.items()}
    values |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | (more or {})
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (stored, kind) in (tensors or random_tensors(architecture, keys=keys)).items():
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            heads = keys["attention.head_count" + "_kv" * ("attn_k" in name)]
            stored = (
                stored.reshape(heads, 2, -1, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
            )
        writer.add_tensor(name, stored, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first


def byte_level_vocabulary(spec, pre):
    """From a `tokenizer.json`'s content."""
    added = {token["content"]: token for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    kinds = {text: 3 if token["special"] else 4 for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [kinds.get(token, 1) for token in tokens],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]],
    }


def write_vocabulary(path, vocabulary, more=None, architecture="llama"):
    """The smallest model that has this vocabulary."""
    keys = SHAPE | {"embedding_length": 32, "feed_forward_length": 32, "attention.head_count": 2}
    keys |= {"block_count": 1, "vocab_size": len(vocabulary["tokens"])}
    return write_gguf(path, architecture, keys, vocabulary=vocabulary, more=more)


def config_of(path):
    return fetch_supported_config(str(path))


def derived(path, name):
    return json.loads((fetch_metadata(str(path)) / name).read_bytes())


def refusal(model, revision=None):
    try:
        fullest(ServerArgs("m"), fetch_supported_config(str(model), revision))
    except ModelError as error:
        assert str(error).isprintable()
        return str(error)
    raise AssertionError(f"{model} was not refused")
