"""Architectures from outside."""

import json
import shutil

import numpy as np
import pytest

import treadle
from tests.models.families import CONFIGS, PROMPT, VOCABULARY, reference_logprobs, write_model
from tests.models.scoring import load, score
from tests.servers import ROOT, serve
from treadle.modeling import Decoder
from treadle.models import families, registry
from treadle.models.model_config import fetch_supported_config, load_model_config

SMOLLM3 = CONFIGS["mistral"] | {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "no_rope_layers": [1, 0, 1],
    "rope_theta": 5e6,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture(scope="module")
def smollm3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm3")
    write_model(folder, SMOLLM3)
    return folder


def install(folder, monkeypatch, target):
    """Make `folder` look as if pip had installed a package with this entry point there."""
    metadata = folder / "more_models-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: more-models\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[treadle.models]\nsmollm3 = {target}\n")
    shutil.copyfile(ROOT / "examples" / "add_smollm3.py", folder / "more_models.py")
    monkeypatch.syspath_prepend(folder)


def test_the_example_reaches_the_scheduler_and_matches_transformers(smollm3, tiny_model):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tiny_model / name, smollm3 / name)
    body = {"input_ids": PROMPT, "return_logprob": True, "logprob_start_len": 0}
    example = (ROOT / "examples" / "add_smollm3.py",)
    flags = ("--skip-server-warmup", "--tokenizer-worker-num", 2)  # each reads the config
    with serve(smollm3, *flags, program=example) as server:
        reply = server.post("/generate", body | {"sampling_params": {"max_new_tokens": 1}}).json()
    found = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    expected = reference_logprobs(smollm3)[range(len(found)), PROMPT[1:]]
    assert np.abs(found - expected).max() < 0.02


def test_an_entry_point_adds_an_architecture(smollm3, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "more_models:SmolLm3")
    assert registry.check_supported(load_model_config(smollm3)).__module__ == "more_models"
    found = score(load(smollm3), PROMPT, range(VOCABULARY))
    assert np.abs(found - reference_logprobs(smollm3)).max() < 0.02


@pytest.mark.parametrize(
    ("target", "words"),
    [("absent_module:X", "cannot load absent_module"), ("more_models:Mlp", "subclass of Decoder")],
)
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, target, words):
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM3))
    install(tmp_path, monkeypatch, target)
    with pytest.raises(treadle.ModelError, match=words):
        load(tmp_path)


def test_register_model_checks_its_arguments():
    with pytest.raises(treadle.ModelError, match="subclass of Decoder"):
        treadle.register_model("mine", dict)
    with pytest.raises(treadle.ModelError, match="model_type first"):
        treadle.register_model(dict, "mine")


def test_a_replaced_architecture_keeps_the_defaults_of_its_type(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    in_a_worker = load_model_config(tmp_path)  # only the schedulers hear of `register_model`
    monkeypatch.setattr(registry, "_registered", {})
    treadle.register_model("mistral", Decoder)
    assert load_model_config(tmp_path) == in_a_worker
    assert registry.check_supported(in_a_worker) is Decoder
    assert in_a_worker.layers[0].cache.window == 4096


def test_a_family_is_added_by_one_file(tmp_path, monkeypatch, request):
    (tmp_path / "newcomer.py").write_text(
        "from treadle.models.families.llama import LlamaFamily\n"
        "class Newcomer(LlamaFamily):\n"
        "    model_type, spellings = 'newcomer', {'depth': 'num_hidden_layers'}\n"
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "newcomer", "depth": 5}))
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    registry._families.cache_clear()
    request.addfinalizer(registry._families.cache_clear)
    assert fetch_supported_config(str(tmp_path)).num_layers == 5
