"""Encoders' tokenizers give the ids of transformers, for one text and for a pair."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers
from transformers import AutoTokenizer

from tests.pooling.samples import EMBEDDER, LONG, TEXTS
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text import word_cache
from treadle.text.frame import longest_first
from treadle.text.tokenizer import Tokenizer

SAMPLES = [*TEXTS, LONG, "x" * 200, "a\u00a0b\u200b \u0301c", "ΟΔΟΣ İi", "<s> <mask> [MASK]", " "]


@pytest.mark.parametrize(
    "model",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # it has only vocab.txt
        "google-bert/bert-base-cased",
        "sentence-transformers/all-mpnet-base-v2",  # its file stores padding and truncation
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_ids_are_those_of_transformers(model):
    folder = fetch_metadata(model)
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    rows = ours.encode_texts(SAMPLES)
    assert rows == theirs(SAMPLES).input_ids
    ids, start = ours.frame.pair(*map(ours.frame.inside, rows[:2]))
    pair = theirs(*SAMPLES[:2], return_token_type_ids=True)
    assert ids == pair.input_ids
    assert start == [*pair.token_type_ids, 1].index(1) % len(ids)
    assert "".join(map(ours.token_text, ours.frame.inside(rows[0]))).strip().endswith(".")


def test_cached_words_give_the_ids_of_whole_texts(monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 20)
    tokenizer = Tokenizer(fetch_metadata(EMBEDDER))
    pieces = st.text(max_size=30) | st.sampled_from([" ", " \u0301", "[SEP]", "the", "##", "\n"])

    @given(st.lists(st.lists(pieces, max_size=8).map("".join), max_size=3))
    @settings(deadline=None, database=None)
    def check(texts):
        assert tokenizer.encode_texts(texts) == [tokenizer.backend.encode(it).ids for it in texts]

    check()


def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it():
    backend = Backend(models.WordLevel({"a": 0, "b": 1}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    for first, second, room in itertools.product(range(1, 9), range(1, 9), range(2, 12)):
        backend.enable_truncation(room)
        ids = backend.encode("a " * first, "b " * second).ids
        if first + second > room:
            assert longest_first(first, second, room) == (ids.count(0), ids.count(1))
