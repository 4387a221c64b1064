"""Models that embed or classify, against transformers and sentence-transformers."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from tests.models.encoders import ENCODERS, TEXTS, config_of, outputs_of, pooled, write_encoder
from tests.models.scoring import load
from tests.models.test_shards import on_ranks
from treadle.args.server_args import ServerArgs
from treadle.backends.cpu import _native
from treadle.backends.cpu.kernels import KERNELS_VARIABLE
from treadle.errors import ConfigError, ModelError
from treadle.models.model_config import fetch_supported_config
from treadle.planner.devices import choose_backend
from treadle.planner.plan import make_plan
from treadle.units import GIB

BACKENDS = ["cpu", "torch"]


def add_stages(folder, *stages, last=()):
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, stage in enumerate(stages, 1):
        kind = type(stage)
        (folder / (path := f"{number}_{kind.__name__}")).mkdir()
        stage.save(str(folder / path))
        entries.append({"path": path, "type": f"{kind.__module__}.{kind.__name__}"})
    entries += [{"path": "9", "type": f"sentence_transformers.models.{name}"} for name in last]
    (folder / "modules.json").write_text(json.dumps(entries))


def through(stages, model, ids, **features):
    features["token_embeddings"] = outputs_of(model, ids).last_hidden_state
    with torch.no_grad():
        return torch.nn.Sequential(*stages)(features)["sentence_embedding"][0]


def assert_close(found, expected, tolerance=2e-5):
    expected = np.array([np.asarray(row) for row in expected])
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < tolerance * max(1, np.abs(expected).max())


def plan(folder, **flags):
    args = ServerArgs(str(folder), **flags)
    config = fetch_supported_config(str(folder), None, args.is_embedding)
    return make_plan(choose_backend(args, config), config, 8 * GIB)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    root = tmp_path_factory.mktemp("bare")
    return {name: (root / name, write_encoder(root / name, config_of(name))) for name in ENCODERS}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ENCODERS)
def test_a_bare_encoder_gives_the_mean_of_its_states(bare, name, backend):
    folder, model = bare[name]
    runner = load(folder, backend=backend)
    expected = [outputs_of(model, ids).last_hidden_state[0].mean(0) for ids in TEXTS]
    assert_close(pooled(runner, TEXTS), expected)
    assert plan(folder, backend=backend).memory.weights == runner.describe()["weight_bytes"]


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("backend", "tp_size", "pp_size"), [("cpu", 3, 2), ("torch", 2, 3)])
def test_several_ranks(bare, name, backend, tp_size, pp_size):
    folder = bare[name][0]
    found, _ = on_ranks(folder, tp_size, pp_size, lambda it: pooled(it, TEXTS), backend=backend)
    assert_close(found, pooled(load(folder), TEXTS))


@pytest.mark.parametrize("name", [*ENCODERS, "qwen3", "gpt2"])
def test_a_classifier_gives_its_logits(tmp_path, name):
    labels = {"0": "bad", "2": "good", "1": "fair"}
    config = config_of(name, "ForSequenceClassification", id2label=labels)
    model = write_encoder(tmp_path, config)
    texts = [ids[:50] for ids in TEXTS]
    expected = [outputs_of(model, ids).logits[0] for ids in texts]
    assert fetch_supported_config(str(tmp_path)).pooling.labels == ("bad", "fair", "good")
    assert_close(pooled(load(tmp_path, backend="torch"), texts), expected)
    assert_close(pooled(load(tmp_path), texts), expected, 2e-5 if name in ENCODERS else 3e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_second_text_of_a_pair_has_its_own_type(bare, backend):
    (folder, model), ids = bare["bert"], TEXTS[2]
    expected = outputs_of(model, ids, token_type_ids=[0] * 5 + [1] * 12).last_hidden_state.mean(1)
    assert_close(pooled(load(folder, backend=backend), [ids], second_type_start=5), expected)


@pytest.mark.parametrize("modes", [Pooling.POOLING_MODES, "cls", "lasttoken"])
@pytest.mark.parametrize("prompt", [0, 3])
def test_pooling_modes_and_dense_layers(tmp_path, modes, prompt):
    model = write_encoder(tmp_path, config_of("bert"))
    pooling = Pooling(72, modes, include_prompt=False)
    stages = [
        pooling,
        Dense(pooling.pooling_output_dimension, 40, use_residual=True),
        Dense(40, 40, False, torch.nn.GELU(), use_residual=True),
        Dense(40, 33, activation_function=None),
    ]
    add_stages(tmp_path, *stages, last=["Normalize"])
    expected = [through(stages, model, ids, prompt_length=prompt) for ids in TEXTS[1:]]
    for backend in BACKENDS:
        runner = load(tmp_path, backend=backend)
        assert_close(pooled(runner, TEXTS[1:], first_pooled=prompt), expected)
        assert plan(tmp_path, backend=backend).memory.weights == runner.describe()["weight_bytes"]
    found = fetch_supported_config(str(tmp_path)).pooling
    assert (found.width, found.normalizes, found.includes_prompt) == (33, True, False)


@pytest.mark.parametrize(
    ("name", "keys", "mode"),
    [
        ("qwen3", {}, "lasttoken"),
        ("qwen3", {}, "weightedmean"),
        ("mistral", {}, "mean"),  # with a window
        ("gemma3", {"use_bidirectional_attention": True}, "mean"),
    ],
)
def test_a_decoder_that_embeds(tmp_path, name, keys, mode):
    model = write_encoder(tmp_path, config_of(name, **keys))
    stages = [Pooling(model.config.hidden_size, mode)]
    add_stages(tmp_path, *stages)
    config = fetch_supported_config(str(tmp_path))
    texts = [ids[: config.max_context_length] for ids in TEXTS]
    expected = [through(stages, model, ids) for ids in texts]
    assert config.reads_whole_texts == (mode != "lasttoken")
    assert_close(pooled(load(tmp_path, backend="torch"), texts), expected)
    assert_close(pooled(load(tmp_path), texts), expected, 3e-3 if mode == "lasttoken" else 2e-5)


def test_a_model_that_generates_embeds_when_asked(tmp_path):
    model = write_encoder(tmp_path, config_of("llama", "ForCausalLM"))
    assert fetch_supported_config(str(tmp_path)).pooling is None
    expected = outputs_of(model.model, TEXTS[2]).last_hidden_state[:, -1]
    assert_close(pooled(load(tmp_path, backend="torch", is_embedding=True), [TEXTS[2]]), expected)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["mpnet", "modernbert"])
def test_no_bit_changes_with_the_batch_or_the_threads(bare, name, quantization):
    runner = load(bare[name][0], quantization=quantization)
    alone = np.concatenate([pooled(runner, [ids]) for ids in TEXTS])
    for threads in (1, 3, 16):
        runner = load(bare[name][0], threads, quantization=quantization)
        assert np.array_equal(pooled(runner, TEXTS[::-1] * 9)[-5:], alone[::-1])
    assert np.array_equal(pooled(runner, TEXTS[:1] * 70), alone[:1].repeat(70, 0))


@pytest.mark.parametrize("kernels", _native.usable_kernels())
def test_every_instruction_set(bare, kernels, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, kernels)
    for folder, model in (bare["mpnet"], bare["modernbert"]):
        runner = load(folder)
        assert runner.describe()["kernels"] == kernels
        expected = [outputs_of(model, ids).last_hidden_state[0].mean(0) for ids in TEXTS]
        assert_close(pooled(runner, TEXTS), expected)


def test_a_pretraining_checkpoint_with_tensorflows_names(tmp_path):
    model = write_encoder(tmp_path, config_of("bert", "ForMaskedLM"))
    file = tmp_path / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file)
    expected = outputs_of(model.bert, TEXTS[2]).last_hidden_state.mean(1)
    assert_close(pooled(load(tmp_path), [TEXTS[2]]), expected)


def write_files(folder, config, files=()):
    for name, content in {"config.json": config, **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\ufeff" + json.dumps(content, indent=1).replace("\n", "\r\n"))
    return folder


def stages_named(*kinds):
    named = [{"path": f"{n}", "type": f"a.{kind}"} for n, kind in enumerate(kinds, 1)]
    return {"modules.json": [{"path": "", "type": "a.Transformer"}, *named]}


def test_the_librarys_older_settings(tmp_path):
    old = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode": None}
    files = stages_named("Pooling") | {"1/config.json": old | {"pooling_mode_max_tokens": False}}
    files["sentence_bert_config.json"] = {"max_seq_length": 99, "do_lower_case": True}
    files["config_sentence_transformers.json"] = {
        "prompts": {"q": "Q: "},
        "default_prompt_name": "q",
    }
    found = fetch_supported_config(str(write_files(tmp_path, config_of("roberta"), files))).pooling
    assert (found.modes, found.width, found.normalizes) == (("cls", "mean"), 144, False)
    assert (found.prompts, found.default_prompt_name, found.lowers_case) == (
        {"q": "Q: "},
        "q",
        True,
    )
    assert plan(tmp_path).context_length == 99
    assert plan(tmp_path, context_length=328).memory.kv_pool == 0
    with pytest.raises(ConfigError, match="exceeds the model's 328 positions"):
        plan(tmp_path, context_length=329)


_POOLS = {"1/config.json": {}}
_DENSE = {"in_features": 72, "out_features": 8}


@pytest.mark.parametrize(
    ("config", "files", "words"),
    [
        (config_of("bert", "ForTokenClassification"), {}, "BertForTokenClassification is not"),
        (config_of("bert", is_decoder=True), {}, "is_decoder"),
        (config_of("bert", position_embedding_type="alibi"), {}, "'alibi' is not supported"),
        (config_of("nomic_bert", moe_every_n_layers=2), {}, "moe_every_n_layers: 2"),
        (config_of("llama", "EncoderModel"), {}, "LlamaEncoderModel is not supported"),
        (config_of("lfm2"), stages_named("Pooling") | _POOLS, "pooled at the end"),
        (config_of("gpt_oss"), stages_named("Pooling") | _POOLS, "pooled at the end"),
        (config_of("bert"), stages_named("Pooling"), "has no config.json"),
        (config_of("bert"), stages_named("Pooling", "LSTM") | _POOLS, "stage 2 of modules.json"),
        (config_of("bert"), stages_named("Dense", "Pooling"), "stage 1 of modules.json, 'Dense'"),
        (config_of("bert"), {"modules.json": {}}, "does not hold a JSON list"),
        (config_of("bert"), {"modules.json": [{"type": "Dense", "path": "../a"}]}, "outside"),
        (
            config_of("bert"),
            stages_named("Pooling") | {"1/config.json": {"pooling_mode": "median"}},
            "pooling_mode in 1/config.json is 'median'",
        ),
        (
            config_of("bert"),
            stages_named("Pooling", "Dense")
            | _POOLS
            | {"2/config.json": _DENSE | {"in_features": 9}},
            "in_features in 2/config.json must be 72",
        ),
    ],
)
def test_what_is_refused_before_any_weights(tmp_path, config, files, words):
    with pytest.raises(ModelError, match=re.escape(words)):
        plan(write_files(tmp_path, config, files))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"kv_cache_gb": 1}, "--kv-cache-gb does nothing, as the model keeps no KV"),
        ({"kv_cache_dtype": "int8"}, "--kv-cache-dtype does nothing"),
        ({"speculative_algorithm": "NGRAM"}, "does nothing, as the model does not generate"),
        ({"max_tokens": 100}, "--max-tokens 100 cannot hold a text of 330 tokens"),
    ],
)
def test_flags_that_would_do_nothing(tmp_path, flags, words):
    with pytest.raises(ConfigError, match=words):
        plan(write_files(tmp_path, config_of("bert")), **flags)
