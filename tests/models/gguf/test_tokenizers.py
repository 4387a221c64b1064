"""A GGUF file's vocabulary gives the ids and the text that the original tokenizer gives."""

import inspect
import json
import random
import textwrap
import unicodedata
from itertools import pairwise

import pytest
import tokenizers
from gguf import TokenType
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from tests.llama_cpp_files import llama_cpp_files
from tests.models.gguf.writer import (
    LETTERS,
    byte_level_vocabulary,
    config_of,
    derived,
    write_vocabulary,
)
from tests.servers import REAL_MODEL
from treadle.chat.templates.jinja import load_templates
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text.tokenizer import Tokenizer
from treadle.text.vocabulary import Vocabulary

_PIECES = [
    *("the", " Text", "wrapWidth", "HTTP", "I'M", " don't", "'ll", "1234567", " 3.14", "٣²"),
    *(" ", "  ", "\t", "\n", "\r\n", "\n\n  ", " " * 19, "\u00a0", "()", "://", "/\n", "_", "\0"),
    *("é", "e\u0301", "日本語", "привет", "नमस्ते", "🦙", "👩‍👧", "<|im_end|>", "<think>"),
]
TEXTS = ["".join(random.Random(seed).choices(_PIECES, k=12)) for seed in range(300)]
CORPUS = [inspect.getsource(textwrap), *TEXTS[:100]]
# As the models' own tokenizer.json files have them.
_ENDING = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
PATTERNS = {
    "llama-bpe": _START + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING,
    "qwen2": _START + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING,
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _ENDING,
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _ENDING,
}


def from_file(tmp_path, vocabulary, more=None):
    path = write_vocabulary(tmp_path / "model.gguf", vocabulary, more)
    return Tokenizer(fetch_metadata(str(path)))


def assert_same(found, original):
    for text in TEXTS:
        ids = original.encode(text, add_special_tokens=False).ids
        assert found.encode(text, add_special_tokens=False) == ids, text
        assert found.decode(ids) == original.decode(ids)
        assert b"".join(map(found.token_bytes, ids)).decode() == original.decode(ids, False)


@pytest.mark.parametrize(
    ("model", "pre"), [(REAL_MODEL, "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_real_vocabularies(tmp_path, model, pre):
    file = fetch_metadata(model) / "tokenizer.json"
    found = from_file(tmp_path, byte_level_vocabulary(json.loads(file.read_bytes()), pre))
    assert_same(found, tokenizers.Tokenizer.from_file(str(file)))


def unbounded_vocabulary():
    """Its merges span words, so any other cutting of a text gives other ids."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": 900, "initial_alphabet": alphabet, "show_progress": False}
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(**options))
    return json.loads(trained.to_str())["model"]


@pytest.mark.parametrize("pre", PATTERNS)
def test_pre_tokenizers(tmp_path, pre):
    model = unbounded_vocabulary()
    vocab = {"Ġdon": len(model["vocab"])} | model["vocab"]  # a word that no merge makes
    merges = [tuple(pair) for pair in model["merges"] if "".join(pair) != "Ġdon"]
    original = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=pre != "qwen2"))
    original.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERNS[pre]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    original.normalizer = normalizers.NFC() if pre == "qwen2" else None
    original.decoder = decoders.ByteLevel()
    original.add_special_tokens(["<|im_end|>"])
    original.add_tokens(["<think>"])
    bos = original.token_to_id("<|im_end|>")
    vocabulary = byte_level_vocabulary(json.loads(original.to_str()), pre) | {"bos_token_id": bos}
    found = from_file(tmp_path, vocabulary)
    assert_same(found, original)
    assert found.encode("") == ([] if pre in ("qwen2", "gpt-4o") else [bos])


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "qwen3moe"])
def test_a_qwen_file_that_names_no_pre_tokenizer_gets_qwen2s(tmp_path, architecture):
    def tokenizer_file(pre):
        vocabulary = {"model": "gpt2", "pre": pre, "tokens": ["a", "b", "ab"], "merges": ["a b"]}
        path = write_vocabulary(tmp_path / f"{pre}.gguf", vocabulary, architecture=architecture)
        return derived(path, "tokenizer.json")

    assert tokenizer_file(None) == tokenizer_file("qwen2") != tokenizer_file("gpt-2")


def join_best_neighbours(text, scores):
    """SentencePiece's own way."""
    pieces = list(text)
    while found := [
        (-scores[a + b], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in scores
    ]:
        at = min(found)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelled = ([p] if p in scores else [f"<0x{b:02X}>" for b in p.encode()] for p in pieces)
    return [piece for group in spelled for piece in group]


@pytest.mark.parametrize(("has_prefix", "has_scores"), [(True, True), (False, True), (True, False)])
def test_sentencepiece(tmp_path, has_prefix, has_scores):
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        CORPUS[:1], trainers.BpeTrainer(vocab_size=700, show_progress=False)
    )
    ranks = trained.get_vocab()
    scores = {piece: -float(ranks[piece]) for piece in sorted(ranks, key=ranks.get)}
    if has_scores:  # as in Llama 2, runs of spaces share the worst score
        scores = dict(sorted(scores.items())) | {"▁" * count: -1e9 for count in range(2, 17)}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    vocabulary = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3, *[6] * 256, *[1] * len(scores)],
        "scores": [scores.get(token, 0.0) if has_scores else -1000.0 for token in tokens],
        "add_space_prefix": None if has_prefix else False,
    }
    found = from_file(tmp_path, vocabulary)
    for text in [*(f"A{text}" for text in TEXTS), *CORPUS[0].split("\n\n")[:3]]:
        pieces = join_best_neighbours("▁" * has_prefix + text.replace(" ", "▁"), scores)
        ids = found.encode(text)
        assert [tokens[at] for at in ids] == ["<s>", *pieces], text
        assert found.decode(ids) == text
        assert b"".join(map(found.token_bytes, ids[1:])).decode() == " " * has_prefix + text
    assert Vocabulary(found.folder).strips_first_space == has_prefix
    if has_prefix:  # Llama 2's and Mistral's templates both mean one space after BOS
        assert found.encode("<s>the") == found.encode("<s> the") == found.encode("the")


def test_special_tokens_endings_and_templates(tmp_path):
    added = {"<|eot_id|>": 3, "<|eom_id|>": 3, "<|x|>": 3, "<tool_call>": 4, "[PAD207]": 5}
    vocabulary = LETTERS | {
        "tokens": [*LETTERS["tokens"], *added],
        "token_type": [*LETTERS["token_type"], *map(TokenType, added.values())],
        "eos_token_id": 203,
        "add_bos_token": False,
        "add_eos_token": True,
    }
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}é{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "tools",
    }
    found = from_file(tmp_path, vocabulary, templates)
    assert config_of(tmp_path / "model.gguf").eos_token_ids == (203, 2, 204)
    assert found.encode("<|x|><tool_call>") == [205, 206, 203]
    assert found.decode([205, 206, 207]) == "<tool_call>" and found.token_bytes(207) == b""
    rendered = {name: t.render([]) for name, t in load_templates(found, None).items()}
    assert rendered == {"default": "<s>é<|eot_id|>", "tool_use": "tools"}
    assert load_templates(from_file(tmp_path, LETTERS), None) == {}


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3"),
        *("qwen2", "qwen35", "refact", "starcoder", "bert-bge"),
    ],
)
def test_the_vocabulary_cases_of_llama_cpp(name):
    path = llama_cpp_files() / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(fetch_metadata(str(path)))
    end = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(end).split(end)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # llama.cpp does not compose accents, but Qwen's own tokenizer does
        ids = list(map(int, line.split()))
        # There a space always goes first. As in transformers, one that is there already will do.
        given = " " + text if name in ("llama-spm", "phi-3") and text.startswith(" ") else text
        assert tokenizer.encode(given, add_special_tokens=False) == ids, text
        assert tokenizer.decode(ids) == text or name == "bert-bge"  # which drops case and spacing


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("phi-3", {"<|endoftext|>", "<|end|>", "</s>"}),
    ],
)
def test_the_endings_of_real_vocabularies(name, endings):
    path = llama_cpp_files() / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(fetch_metadata(str(path)))
    ids = derived(path, "generation_config.json")["eos_token_id"]
    assert set(map(tokenizer.backend.id_to_token, ids)) == endings
    if name == "phi-3":
        assert tokenizer.encode("<|user|>\nHi<|end|>\n") == [1, 32010, 6324, 32007]


def test_the_end_of_one_harmony_message_does_not_end_the_reply(tmp_path):
    markers = ["<|end|>", "<|return|>", "<|call|>"]
    vocabulary = {
        "tokens": LETTERS["tokens"] + markers,
        "token_type": LETTERS["token_type"] + [3] * 3,
    }
    from_file(tmp_path, LETTERS | vocabulary)
    assert config_of(tmp_path / "model.gguf").eos_token_ids == (2, 204, 205)
