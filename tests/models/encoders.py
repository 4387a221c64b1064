"""A tiny random model of each family that embeds or classifies, and a way to run texts on it."""

import json

import numpy as np
import torch
import transformers

from tests.models.families import CONFIGS, LONG_PROMPT, VOCABULARY, randomize
from tests.models.scoring import PAGES_EACH
from treadle.messages import PoolingOptions, Sampling, TokenizedRequest
from treadle.runner.interface import Chunk

_SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 72, "intermediate_size": 100}
_SHAPE |= {"num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 330}
_NO_IDS = dict.fromkeys(("eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"))
_NOMIC = {"n_embd": 72, "n_inner": 100, "n_layer": 3, "n_head": 4, "activation_function": "swiglu"}
# The start of each architecture's name, and its keys.
ENCODERS = {
    "bert": ("Bert", _SHAPE),
    "distilbert": (
        "DistilBert",
        {"vocab_size": VOCABULARY, "dim": 72, "hidden_dim": 100, "n_layers": 3, "n_heads": 4},
    ),
    "roberta": ("Roberta", _SHAPE | {"type_vocab_size": 1, "layer_norm_eps": 1e-3}),
    "xlm-roberta": ("XLMRoberta", _SHAPE | {"pad_token_id": 4, "hidden_act": "relu"}),
    "mpnet": ("MPNet", _SHAPE),
    "modernbert": (
        "ModernBert",
        _SHAPE | _NO_IDS | {"pad_token_id": 0, "local_attention": 22, "local_rope_theta": 90.0},
    ),
    "nomic_bert": ("NomicBert", _SHAPE | _NOMIC),
}
# They hold the padding ids, and their lengths cross the kernel's tiles and blocks.
TEXTS = [[7], [9, 1, 4, 0, 30, 1, 8], LONG_PROMPT[:17], LONG_PROMPT[20:85], LONG_PROMPT[:301]]


def config_of(name, ending="Model", **keys):
    if name in ENCODERS:
        start, own = ENCODERS[name]
        return {"model_type": name, "architectures": [start + ending]} | own | keys
    [architecture] = CONFIGS[name]["architectures"]
    start = architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    start += "Text" * (start == "Gemma3" and ending != "ForCausalLM")
    return CONFIGS[name] | {"architectures": [start + ending]} | keys


def write_encoder(folder, config):
    """Return transformers' model."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    model_class = getattr(transformers, config["architectures"][0])
    settings = model_class.config_class.from_pretrained(folder, attn_implementation="eager")
    model = model_class(settings).eval()
    randomize(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model


def outputs_of(model, ids, **inputs):
    with torch.no_grad():
        return model(torch.tensor([ids]), **{key: torch.tensor([x]) for key, x in inputs.items()})


def chunks_of(texts, **options):
    chunks = []
    for number, ids in enumerate(texts):
        request = TokenizedRequest(
            key=str(number),
            rid="",
            reply_to="",
            input_ids=ids,
            sampling=Sampling(max_new_tokens=0),
            pooling=PoolingOptions(**options),
        )
        pages = list(range(PAGES_EACH))
        chunks.append(Chunk(request, ids, 0, len(ids), pages, window_pages=pages, state_slot=0))
    return chunks


def pooled(runner, texts, **options):
    """In one step, unless they would share the pages of a model that has a cache."""
    chunks = chunks_of(texts, **options)
    steps = [chunks] if runner.cache_traits.reads_whole_texts else [[it] for it in chunks]
    results = [result for step in steps for result in runner.submit(step)()]
    return np.array([np.frombuffer(result.pooled, "<f4") for result in results])
