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

from treadle.args.server_args import ServerArgs
from treadle.checkpoint.dummy import DummyCheckpoint
from treadle.models.model_config import load_model_config
from treadle.models.registry import check_supported, family_for
from treadle.models.shard import Shard
from treadle.models.weights import Weights, activation_of
from treadle.planner.footprint import fullest

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())
MODEL_TYPES = [
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3_text", "gemma4_text", "gemma4_unified_text", "phi3", "gpt2"),
    *("gpt_oss", "ministral3", "mixtral", "smollm3", "granite", "lfm2"),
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
    assert known.keys() <= asked.keys()
    listed = {tensor: shape for tensor, shape in known.items() if shape}
    assert {tensor: asked[tensor] for tensor in listed} == listed
    total = sum(map(math.prod, shapes.values()))
    assert sum(map(math.prod, asked.values())) == total
    if "parameters" in published:
        assert total == published["parameters"]
    args = ServerArgs("m", backend="torch", device="cpu", dtype="float32")
    assert fullest(args, config).weights == pytest.approx(4 * total, rel=0.002)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_missing_keys_take_the_defaults_of_transformers(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    bare = load_model_config(tmp_path)
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    full = load_model_config(tmp_path)
    assert vars(bare) | {"raw": None} == vars(full) | {"raw": None}
    # A key that both files lack would agree with itself, so look each default up.
    reference, family = json.loads((tmp_path / "config.json").read_text()), family_for(model_type)
    reference |= reference.get("rope_parameters") or {}
    reference = {family.spellings.get(key, key): value for key, value in reference.items()}
    assumed = {key: v for key, v in family.defaults.items() if v is not None and key in bare.raw}
    assert assumed and assumed == {key: reference[key] for key in assumed}
    assert activation_of(bare) == activation_of(full)
