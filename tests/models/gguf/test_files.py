"""GGUF files as they come: split, cut, changed, or holding what is not supported."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from tests.models.gguf.mock_hub import REPO, running_hub
from tests.models.gguf.writer import (
    LETTERS,
    SHAPE,
    byte_level_vocabulary,
    config_of,
    derived,
    random_tensors,
    refusal,
    write_gguf,
)
from tests.models.scoring import load, score
from tests.servers import REAL_MODEL, serve
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import ConfigError, ModelError
from treadle.models.model_config import load_model_config
from treadle.text.tokenizer import Tokenizer

TENSORS = random_tensors()
VECTOR = np.ones(16, np.float32), "F32"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def logprobs(path):
    return score(load(path), list(range(20)), range(50))


def test_a_lone_file_and_a_split_one_on_the_hub_serve_chats(tmp_path, path, monkeypatch):
    original = Tokenizer(fetch_metadata(REAL_MODEL))
    vocabulary = byte_level_vocabulary(json.loads(original.backend.to_str()), "smollm")
    keys = SHAPE | {"embedding_length": 64, "attention.head_count": 4, "vocab_size": 49152}
    content = {"keys": keys, "vocabulary": vocabulary | {"eos_token_id": 2}}
    content["more"] = {"tokenizer.chat_template": original.config["chat_template"]}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 6}
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["é 1"]}}}

    def ask(server, **fields):
        reply = server.post("/v1/chat/completions", chat | fields).json()
        return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]

    with serve(write_gguf(path, **content), "--threads", 1) as server:
        text, tokens = ask(server)
        assert text and tokens == 31 + 6  # the template adds a system prompt
        assert ask(server, logit_bias={"2": 100}) == ("", 31 + 1)
        assert json.loads(ask(server, response_format=schema, max_tokens=30)[0]) == "é 1"
    with running_hub(tmp_path / "repo", tmp_path / "cache", monkeypatch) as hub:
        write_gguf(hub.folder / "Tiny-Q8_0.gguf", **content, split_max_tensors=12)
        with serve(f"{REPO}:Q8_0", "--threads", 1) as server:
            assert ask(server) == (text, tokens)
        assert len(hub.downloads) == 2


def test_how_a_model_is_filed_changes_no_bit(tmp_path, path):
    expected = logprobs(write_gguf(path))
    first = write_gguf(tmp_path / "a b.gguf", split_max_tensors=8, small_first_shard=True)
    assert first.name == "a b-00001-of-00004.gguf"
    aligned = write_gguf(tmp_path / "aligned.GGUF", more={"general.alignment": 4096})
    for file in (first, first.with_name("a b-00003-of-00004.gguf"), aligned):
        assert np.array_equal(logprobs(file), expected)
    assert np.array_equal(logprobs(path.rename(tmp_path / "sha256-0123")), expected)


def test_a_missing_cut_or_renamed_part_is_named(tmp_path, path):
    first = write_gguf(path, split_max_tensors=12)
    second = tmp_path / "model-00002-of-00002.gguf"
    fetch_metadata(str(first))
    second.write_bytes(second.read_bytes()[:-100])
    assert f"{second} is cut short" in refusal(first)
    second.unlink()
    assert f"cannot read {second}: No such file" in refusal(first)
    assert "is part 1 of 2" in refusal(first.rename(path))


def test_other_things_than_a_gguf_file(tmp_path, path):
    assert "is no file" in refusal(path)
    for content in ("", "<html>"):
        path.write_text(content)
        assert "is not a GGUF file" in refusal(path)
    assert f"{path} is not a GGUF file" in refusal(tmp_path)
    write_gguf(tmp_path / "other.gguf")
    assert f"name one, as in {path}" in refusal(tmp_path)
    with pytest.raises(ConfigError, match="--revision needs a hub id"):
        fetch_metadata(str(write_gguf(path)), "main")
    assert "big-endian" in refusal(write_gguf(path, endianess=gguf.GGUFEndian.BIG))


def test_a_file_cut_anywhere_is_refused(path):
    content = write_gguf(path).read_bytes()
    for size in (*range(5, 5000, 97), len(content) // 2, len(content) - 40):
        path.write_bytes(content[:size])
        assert "is cut short" in refusal(path)


def test_a_damaged_header_gives_no_other_error(path):
    content, draw = write_gguf(path).read_bytes(), random.Random(0)
    end = gguf.GGUFReader(path).data_offset
    places = [*range(700), *range(end - 1300, end)]
    refused = 0
    for at in draw.sample(places, 150):
        with path.open("r+b") as file:
            file.write(content[:at] + draw.randbytes(1) + content[at + 1 : end])
        try:
            config_of(path)
        except ModelError as error:
            assert str(error).isprintable()
            refused += 1
    assert refused > 75


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "gemma2"}, "architecture 'gemma2'"),
        ({"architecture": "rwkv7", "vocabulary": {"model": "rwkv"}}, "architecture 'rwkv7'"),
        ({"more": {"general.type": "adapter"}}, "its type is 'adapter'"),
        ({"architecture": "phi3", "more": {"phi3.expert_count": 8}}, "phi3 model with experts"),
        ({"keys": {"context_length": None}}, "has no llama.context_length"),
        ({"keys": {"feed_forward_length": [512]}}, "feed_forward_length has the wrong type or len"),
        ({"keys": {"rope.dimension_count": 16}}, "rope.dimension_count"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "RoPE scaling 'longrope'"),
        ({"keys": {"rope.scaling.attn_factor": 1.2}}, "attn_factor"),
        ({"keys": {"block_count": 3}}, "has no tensor blk.2.attn_norm.weight"),
        ({"tensors": {"blk.1.attn_sinks.weight": VECTOR}}, "'blk.1.attn_sinks.weight'"),
        ({"tensors": {"rope_freqs.weight": (VECTOR[0] * 0, "F32")}}, "16 positive F32"),
        ({"tensors": {"output.weight": (np.zeros((203, 144), "u1"), "NVFP4")}}, "as NVFP4"),
        ({"vocabulary": {"model": "rwkv"}}, "tokenizer 'rwkv'"),
        ({"vocabulary": {"model": "gpt2", "pre": "falcon"}}, "pre-tokenizer 'falcon'"),
        ({"vocabulary": {"model": "gpt2"}}, "pre-tokenizer 'default'"),
        ({"vocabulary": {"scores": [0.5]}}, "scores has the wrong type or length"),
    ],
)
def test_what_is_not_supported_is_named(path, changes, words):
    usual = {"keys": SHAPE, "tensors": TENSORS, "vocabulary": LETTERS}
    content = changes | {name: value | changes.get(name, {}) for name, value in usual.items()}
    line = refusal(write_gguf(path, **content))
    assert line.startswith(str(path)) and words in line


def test_defaults_and_both_scalings_come_from_the_file(path):
    more = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    more["tokenizer.ggml.suppress_tokens"] = [3, 4]
    tensors = TENSORS | {"rope_freqs.weight": (VECTOR[0] * 3, "F32")}
    write_gguf(path, keys=SHAPE | {"rope.scale_linear": 2.0}, tensors=tensors, more=more)
    config = load_model_config(fetch_metadata(str(path)))
    assert config.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert config.suppress_tokens == (3, 4)
    assert config.norm_eps == 1e-5 and config.rope["full_attention"]["divisors"] == [6] * 16


def test_a_later_start_reads_no_header_and_imports_little(path):
    folder = fetch_metadata(str(write_gguf(path)))
    program = (
        "import sys; from treadle.checkpoint.model_files import fetch_metadata;"
        "print(fetch_metadata(sys.argv[1]), *{'gguf', 'numpy', 'huggingface_hub'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert output.strip() == str(folder)


def test_a_file_changed_in_place_is_read_again(path):
    before = write_gguf(path).stat()
    assert config_of(path).max_context_length == 256
    write_gguf(path, keys=SHAPE | {"context_length": 128})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert config_of(path).max_context_length == 128


def test_starts_at_the_same_time_share_one_whole_folder(path, assets):
    write_gguf(path)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: derived(path, "tokenizer.json"), range(8)))
    [folder] = (assets / "treadle" / "gguf").iterdir()
    (folder / "tokenizer.json").unlink()
    assert found == [derived(path, "tokenizer.json")] * 8


def test_a_cache_that_cannot_be_written(path, assets):
    assets.write_text("a file")
    assert "set HF_ASSETS_CACHE" in refusal(write_gguf(path))
