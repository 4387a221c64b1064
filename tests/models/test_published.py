"""The loader against real checkpoints' settings, parameter counts and tensor names.

`published.json` has, for each, the values of its `config.json` that bear on the text model, that
model's exact parameter count, and names (with a shape, or null) from listings of its tensors.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from treadle.checkpoint.dummy import DummyCheckpoint
from treadle.models.model_config import load_model_config
from treadle.models.registry import check_supported
from treadle.models.shard import Shard
from treadle.models.weights import Weights

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())
MODEL_TYPES = [
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3_text", "gemma4_text", "gemma4_unified_text", "phi3", "gpt2"),
]


class Listing(DummyCheckpoint):
    """Has the tensors that transformers would save, and notes the ones that are asked for."""

    def __init__(self, names):
        super().__init__("bfloat16")
        self.names, self.asked = names, {}

    def __contains__(self, name):
        return name in self.names

    def tensor(self, name, *shape):
        self.asked[name] = list(shape)
        return super().tensor(name, *shape)


def text_tensors(folder, prefix):
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(text)
    prefix = prefix or ("model." if text is config else "model.language_model.")
    tensors = model.state_dict().items()
    shapes = {name.replace("model.", prefix, 1): list(tensor.shape) for name, tensor in tensors}
    if text.tie_word_embeddings:
        del shapes["lm_head.weight"]
    return shapes


def load_shapes(config, names):
    listing = Listing(names)
    packer = SimpleNamespace(vector=len, matrix=lambda *_, **__: None, experts=lambda *_: None)
    check_supported(config)(Weights(config, Shard(), 4096, listing, packer))
    return listing.asked


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_checkpoint(tmp_path, name):
    published = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(published["config"]))
    config, shapes = load_model_config(tmp_path), text_tensors(tmp_path, published.get("prefix"))
    assert load_shapes(config, shapes) == shapes
    known = published.get("tensors", {})
    # Experts are stacked in transformers' memory, but on disk only where the listing says so.
    asked = load_shapes(config, {n for n in shapes if not n.endswith("_proj")} | known.keys())
    for tensor, shape in known.items():
        assert asked[tensor] == (shape or asked[tensor])
    total = sum(map(math.prod, asked.values()))
    assert total == published.get("parameters", total)
    assert sum(vars(Shard().parameters(config)).values()) == pytest.approx(total, rel=0.002)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_missing_keys_take_the_defaults_of_transformers(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    bare = load_model_config(tmp_path)
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    full = load_model_config(tmp_path)
    assert vars(bare) | {"raw": None} == vars(full) | {"raw": None}
    for key in ("hidden_act", "num_experts_per_tok", "query_pre_attn_scalar"):
        assert bare.raw.get(key, "silu") == full.raw.get(key, "silu")
