"""Tokenizers of each style, read from their files as transformers reads them."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import decoders, normalizers, pre_tokenizers

from tests.frontend.test_incremental_text import Style, joined
from tests.llama_cpp_files import LLAMA_2_VOCABULARY, llama_cpp_files
from tests.servers import REAL_MODEL, wait_until
from tests.text.sentencepiece import write_sentencepiece_tokenizer
from treadle.chat.templates.markers import MarkerGuard
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import ModelError
from treadle.grammar.masks import Grammars
from treadle.messages import Grammar, Sampling, TokenizedRequest
from treadle.text.tokenizer import Tokenizer

TEXTS = ["the cat sat", "Hello, wide  world!\nIt's 2024: café", " a leading space", "a\tb 日本 🦙"]


def reference(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def assert_streams_as_decoded(style, ids):
    for skip in (True, False):
        whole = style.tokenizer.decode(ids, skip_special_tokens=skip)
        options = {"skip_special_tokens": skip}
        assert joined(style.run(ids, continues_prompt=False, **options)) == whole
        start = style.tokenizer.decode(ids[:2], skip_special_tokens=skip)
        assert start + joined(style.run(ids[2:], prompt=ids[:2], **options)) == whole


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_real_byte_level_and_unigram_files(name):
    from transformers import AutoTokenizer

    folder = fetch_metadata(name)
    style, expected = Style(folder), AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, f"one{expected.eos_token}two"]:
        ids = style.tokenizer.encode(text)
        assert ids == expected.encode(text)
        assert_streams_as_decoded(style, ids)
    # After a first token, each adds its own text.
    backend, first = style.tokenizer.backend, style.ids("a")
    everything = range(backend.get_vocab_size())
    texts = backend.decode_batch([[*first, token_id] for token_id in everything], False)
    assert ["a" + style.tokenizer.token_text(token_id) for token_id in everything] == texts


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_metaspace(tmp_path, scheme):
    backend = Tokenizer(write_sentencepiece_tokenizer(tmp_path)).backend
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Metaspace(prepend_scheme=scheme), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(tmp_path / "tokenizer.json"))
    style = Style(tmp_path)
    for text in ("the cat sat", "at</s>the  cat", "the é 日本"):
        assert_streams_as_decoded(style, style.ids(text))
    guard = MarkerGuard(style.tokenizer.backend)
    ids = guard.encode("<s>the " + guard.hide("</s> cat"))
    assert 2 not in ids and ids[:2] == style.ids("<s>the")
    assert style.tokenizer.decode(ids) == "the </s> cat"


@pytest.fixture(scope="module")
def llama_2_file():
    """Its real vocabulary, with the normalizer of its published `tokenizer.json`."""
    from gguf import GGUFReader
    from transformers import LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    fields = GGUFReader(llama_cpp_files() / LLAMA_2_VOCABULARY).fields
    pieces = fields["tokenizer.ggml.tokens"].contents()
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    backend = LlamaTokenizer(vocab, generate_merges(vocab)).backend_tokenizer
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    return backend.to_str()


@pytest.mark.parametrize(
    ("settings", "bracket"),
    [
        ({"legacy": False}, 29961),
        ({}, 29961),
        ({"legacy": True}, 518),
        ({"legacy": True, "add_prefix_space": False}, 29961),
    ],
)
def test_llama_2_has_spaces_where_its_config_says(tmp_path, llama_2_file, settings, bracket):
    from transformers import AutoTokenizer

    (tmp_path / "tokenizer.json").write_text(llama_2_file)
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | settings))
    style, expected = Style(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert style.ids("<s>[INST]")[:2] == [1, bracket]
    for text in [*TEXTS, "<s>[INST] Hi [/INST] Yes </s><s> [INST]\nNo"]:
        ids = style.ids(text)
        assert ids == expected.encode(text, add_special_tokens=False)
        assert style.tokenizer.decode(ids, skip_special_tokens=False) == expected.decode(ids)
        assert_streams_as_decoded(style, ids)


@pytest.fixture
def with_config(tmp_path):
    def write(by_id, **settings):
        source = fetch_metadata(REAL_MODEL)
        shutil.copyfile(source / "tokenizer.json", tmp_path / "tokenizer.json")
        config = json.loads((source / "tokenizer_config.json").read_bytes()) | settings
        config["added_tokens_decoder"] |= by_id
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def token(content, special=False, **flags):
    return {"content": content, "special": special, "normalized": False, **flags}


def test_tokens_that_only_the_config_lists(with_config):
    by_id = {"49153": token("<|turn|>", True, rstrip=True), "49152": token("<tool_call>")}
    folder = with_config(by_id, pad_token={"content": "Paris", "__type": "AddedToken"})
    style, expected = Style(folder), reference(folder)
    text = "In<tool_call> <|turn|>  Paris<|im_end|>"
    ids = style.ids(text)
    assert ids == expected.encode(text) and {49152, 49153} < set(ids)
    assert style.tokenizer.decode(ids) == expected.decode(ids, skip_special_tokens=True)
    assert style.tokenizer.decode(ids) == "In<tool_call> "
    assert_streams_as_decoded(style, ids)

    grammars = Grammars(folder, 49160, [2])
    sampling = Sampling(max_new_tokens=1, grammar=Grammar("start: <|turn|>"))
    grammars.add(TokenizedRequest(key="k", rid="", reply_to="", input_ids=[1], sampling=sampling))
    wait_until(lambda: grammars.is_ready("k"))
    allowed = np.unpackbits(np.frombuffer(grammars.mask("k"), np.uint8), bitorder="little")
    assert np.flatnonzero(allowed).tolist() == [49153]


def test_listed_tokens_keep_their_ids_after_a_gap_and_displace_none(with_config):
    by_id = {"49155": token("<a>"), "500": token("<b>"), "3": token("<c>")}
    style = Style(with_config(by_id, pad_token="<not in the vocabulary>"))
    assert style.ids("<a>") == [49155] and style.tokenizer.token_bytes(49155) == b"<a>"
    plain = Style(fetch_metadata(REAL_MODEL))
    text = "<b><c><repo_name><not in the vocabulary>"
    assert style.ids(text) == plain.ids(text)


@pytest.mark.parametrize(
    ("by_id", "words"),
    [({"x": token("<a>")}, "added_tokens_decoder"), ({str(2**40): token("<a>")}, "far-off id")],
)
def test_a_listed_token_with_a_bad_id_is_an_error(with_config, by_id, words):
    with pytest.raises(ModelError, match=words):
        Tokenizer(with_config(by_id))
