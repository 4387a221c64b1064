"""The tokenizers of encoders' GGUF files, against the originals."""

import json

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tests.llama_cpp_files import llama_cpp_files
from tests.models.gguf.test_tokenizers import TEXTS, from_file
from tests.models.gguf.writer import LETTERS, byte_level_vocabulary, refusal, write_vocabulary
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text.tokenizer import Tokenizer

MORE_TEXTS = [*TEXTS, "ﬁ ＡＢＣ ① Ⅷ™\u200b ", "x" * 120, "Ünïcödé [SEP] </s> ##ing [unused3]", ""]


def original(model):
    return tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))


def assert_same(found, expected):
    for text, second in zip(MORE_TEXTS, MORE_TEXTS[::-1], strict=True):
        assert found.encode(text) == expected.encode(text).ids, text
        ours, theirs = found.backend.encode(text, second), expected.encode(text, second)
        assert (ours.ids, ours.type_ids) == (theirs.ids, theirs.type_ids)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("bert-bge", "google-bert/bert-base-uncased"),
        ("nomic-bert-moe", "FacebookAI/xlm-roberta-base"),
    ],
)
def test_real_files(name, model):
    path = llama_cpp_files() / f"ggml-vocab-{name}.gguf"
    assert_same(Tokenizer(fetch_metadata(str(path))), original(model))


@pytest.mark.parametrize("lowers", [False, None])
def test_a_cased_vocabulary_whether_or_not_the_file_says_so(tmp_path, lowers):
    expected = original("google-bert/bert-base-cased")
    pieces = map(expected.id_to_token, range(expected.get_vocab_size()))
    special = expected.get_added_tokens_decoder()
    kinds = [3 if at in special else 1 for at in range(expected.get_vocab_size())]
    tokens = [
        piece if kind == 3 else piece[2:] if piece.startswith("##") else f"▁{piece}"
        for piece, kind in zip(pieces, kinds, strict=True)
    ]
    vocabulary = {"model": "bert", "tokens": tokens, "token_type": kinds}
    assert_same(from_file(tmp_path, vocabulary | {"normalizer.lowercase": lowers}), expected)


def test_a_character_map_in_base64_as_ollama_has_it(tmp_path):
    encoded = json.loads(original("google-t5/t5-small").to_str())["normalizer"]
    changes = {"model": "t5", "precompiled_charsmap": list(encoded["precompiled_charsmap"])}
    assert from_file(tmp_path, LETTERS | changes).backend.normalizer.normalize_str("ﬁＡ") == "fiA"


def test_robertas_pairs(tmp_path):
    expected = original("FacebookAI/roberta-base")
    vocabulary = byte_level_vocabulary(json.loads(expected.to_str()), "roberta-bpe")
    marks = {"bos_token_id": 0, "eos_token_id": 2, "add_bos_token": True, "add_eos_token": True}
    assert_same(from_file(tmp_path, vocabulary | marks), expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"precompiled_charsmap": [0, 4, 0, 0, 1]}, "precompiled_charsmap cannot be read"),
        ({"unknown_token_id": 999}, "has no unknown token"),
        ({"model": "rwkv"}, "tokenizer 'rwkv', which is not supported"),
    ],
)
def test_refusals(tmp_path, changes, words):
    path = write_vocabulary(tmp_path / "model.gguf", LETTERS | {"model": "t5"} | changes)
    assert words in refusal(path)
