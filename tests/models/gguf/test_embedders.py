"""Embedders and classifiers as llama.cpp's converter writes them, against the originals."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from tests.models.encoders import outputs_of, pooled
from tests.models.gguf.converted_embedders import (
    EMBEDDERS,
    TEXTS,
    published,
    without_pooler,
    write_embedders,
)
from tests.models.gguf.test_converted import damage_headers, rewritten
from tests.models.gguf.writer import config_of, refusal
from tests.models.scoring import load
from tests.models.test_pooling import assert_close, plan
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text.tokenizer import Tokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES = ["How many people live in Berlin?", "Berlin has 3,520,031 inhabitants (Einwöhner)."]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedders")
    real = {model: root / f"{Path(model).name}.gguf" for model in (EMBEDDER, RERANKER)}
    return real | write_embedders(root, [(published(model), path) for model, path in real.items()])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_rows_match_transformers(converted, name):
    path, expected = converted[name]
    runner, pooling = load(path), config_of(path).pooling
    assert_close(pooled(runner, TEXTS), expected, 2e-3 if "qwen3" in name else 5e-5)  # f16 KV
    assert_close(pooled(load(path, backend="torch"), TEXTS), expected, 5e-5)
    assert plan(path, backend="cpu").memory.weights == runner.describe()["weight_bytes"]
    labels = {1: ("LABEL_0",), 3: ("bad", "fair", "good")}.get(expected.shape[1], ())
    assert (pooling.labels, pooling.normalizes) == (labels, not labels)


def test_a_real_embedder(converted):
    path = converted[EMBEDDER]
    tokenizer = Tokenizer(fetch_metadata(str(path)))
    rows = pooled(load(path), [tokenizer.encode(text) for text in SENTENCES])
    expected = SentenceTransformer(str(published(EMBEDDER))).encode(SENTENCES)
    assert_close(rows / np.linalg.norm(rows, axis=1, keepdims=True), expected)


def test_a_real_reranker(converted):
    path = converted[RERANKER]
    pair = Tokenizer(fetch_metadata(str(path))).backend.encode(*SENTENCES)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(published(RERANKER))
    expected = outputs_of(without_pooler(model), pair.ids, token_type_ids=pair.type_ids).logits
    assert_close(pooled(load(path), [pair.ids], second_type_start=pair.type_ids.index(1)), expected)


@pytest.mark.parametrize("name", ["xlm-r reranker", "modernbert classifier", "gemma dense"])
def test_a_damaged_header_gives_no_other_error(converted, tmp_path, name):
    assert damage_headers(converted[name][0], tmp_path / "damaged.gguf", 30) > 5


OTHER_KINDS = {
    "gemma dense": {  # Ollama's
        "keys": [(".*attention.causal", ""), ("^gemma-embedding", "gemma3")],
        "names": [("dense_2", "dense.0"), ("dense_3", "dense.1"), ("^output_norm", "norm")],
        "values": {"general.architecture": "gemma3"},
    },
    "gemma": {"keys": [(".*attention.causal", "")]},
    "xlm-r reranker": {"keys": [(".*output_labels", "")], "values": {"bert.pooling_type": 4}},
    "modernbert reranker": {"keys": [(r".*(classifier\.|hidden_activation).*", "")]},
}


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_ollamas_and_early_files_give_the_same_bits(converted, tmp_path, name):
    path = converted[name][0]
    other = rewritten(path, tmp_path / "sha256-0123", **OTHER_KINDS[name])
    assert np.array_equal(pooled(load(other), TEXTS), pooled(load(path), TEXTS))


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("bert", {"bert.pooling_type": 7}, "has 7 for bert.pooling_type"),
        ("bert", {"bert.pooling_type": 4}, "reranker that has no tensor cls.output.weight"),
        ("bert", {"bert.attention.causal": True}, "is a causal bert model"),
        ("bert", {"bert.context_length": 200}, "shape (128, 256) for position_embd.weight"),
        ("nomic", {"general.architecture": "nomic-bert-moe"}, "architecture 'nomic-bert-moe'"),
        ("xlm-r reranker", {"bert.classifier.output_labels": ["a", "b"]}, "wrong type or length"),
        ("qwen3-reranker", {"qwen3.classifier.output_labels": ["a", "b"]}, "other than yes and no"),
    ],
)
def test_refusals(converted, tmp_path, name, values, words):
    assert words in refusal(rewritten(converted[name][0], tmp_path / "model.gguf", values=values))
