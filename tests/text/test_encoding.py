"""A long text has the same ids in pieces as in one go."""

import random

import pytest
from tokenizers import Tokenizer

from tests.text.sentencepiece import write_sentencepiece_tokenizer
from treadle.text import encoding

PARTS = (
    *("the", "cat", "sat", " ", " ", "   ", "\n\n", "'s", "12345", "...", "e\u0301", "é"),
    *("織機", "。", "👀", "<s>", "<|im_end|>", "a" * 300, " " * 300),
)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("adds", [False, True])
def test_pieces_change_no_id(tiny_model, tmp_path, monkeypatch, kind, adds):
    folder = tiny_model if kind == "byte-level" else write_sentencepiece_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    monkeypatch.setattr(encoding, "_PIECE_CHARS", 600)
    mixed = "".join(random.Random(0).choices(PARTS, [50] * (len(PARTS) - 2) + [1, 1], k=15_000))
    assert len(list(encoding._cuts(tokenizer, mixed))) > 50
    for text in (mixed, "a" * 5000, " " * 5000, "the " * 450 + "cat."):
        expected = tokenizer.encode(text, add_special_tokens=adds).ids
        assert encoding.encode(tokenizer, text, add_special_tokens=adds) == expected
