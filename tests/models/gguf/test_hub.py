"""Models on the hub: only what is needed is fetched, and problems show before any download."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.models.gguf.mock_hub import REPO, running_hub
from tests.models.gguf.writer import SHAPE, config_of, random_tensors, refusal, write_gguf
from treadle.checkpoint.gguf.names import choose
from treadle.checkpoint.hub import cache_folder
from treadle.checkpoint.model_files import fetch_metadata, fetch_weights
from treadle.errors import ModelError

MODEL = f"{REPO}:q8_0"
NAMES = [
    *(f"Tiny-{quant}.gguf" for quant in ("F16", "BF16", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q2_K")),
    *("Tiny-Q2_K_L.gguf", "Tiny-UD-Q2_K_XL.gguf", "Tiny-UD-Q4_K_S.gguf", "mmproj-F16.gguf"),
    *("tiny.q4_0-imat.gguf", "Tiny-Q6_K.gguf", "imatrix.gguf", "README.md"),
    *("mtp-Q4_K_M.gguf", "MTP/Tiny-F16.gguf"),
    *(f"{stem}-0000{n}-of-00002.gguf" for stem in ("Tiny-Q6_K", "Q8_0/Tiny-Q8_0") for n in (1, 2)),
    "Tiny-Q5_0-00001-of-00002.gguf",
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path / "repo", tmp_path / "cache", monkeypatch) as hub:
        write_gguf(hub.folder / "Tiny-Q8_0.gguf")
        (hub.folder / "Tiny-Q4_0.gguf").write_text("must not be read")
        yield hub


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("", ["Tiny-Q4_K_M.gguf"]),
        ("F16", ["Tiny-F16.gguf"]),
        ("q4_k_m", ["Tiny-Q4_K_M.gguf"]),
        ("Q2_K", ["Tiny-Q2_K.gguf"]),
        ("Q2_K_XL", ["Tiny-UD-Q2_K_XL.gguf"]),
        ("Q4_0", ["tiny.q4_0-imat.gguf"]),
        ("Q6_K", ["Tiny-Q6_K.gguf"]),
        ("Tiny-Q4_K_S.gguf", ["Tiny-Q4_K_S.gguf"]),
        ("Q8_0", [f"Q8_0/Tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]),
    ],
)
def test_the_files_that_a_quant_means(quant, files):
    assert choose(REPO, quant, NAMES) == files


@pytest.mark.parametrize(
    ("quant", "words"),
    [
        ("Q4_K_S", "could mean Tiny-Q4_K_S.gguf or Tiny-UD-Q4_K_S.gguf"),
        ("Q4_K", "no GGUF file for Q4_K; it has .*Tiny-Q4_K_M.gguf"),
        ("Q5_0", "has no Tiny-Q5_0-00002-of-00002.gguf"),
    ],
)
def test_a_quant_that_means_no_one_model(quant, words):
    with pytest.raises(ModelError, match=words):
        choose(REPO, quant, NAMES)


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_headers_come_first_and_then_only_the_chosen_parts(hub, knows_ranges):
    hub.knows_ranges = knows_ranges
    tensors = random_tensors(kind_of=lambda name: "F32", keys=SHAPE | {"block_count": 3})
    tensors["rope_freqs.weight"] = np.arange(1, 17, dtype=np.float32), "F32"
    (hub.folder / "big").mkdir()
    keys = SHAPE | {"block_count": 3}
    write_gguf(
        hub.folder / "big/Tiny[1]-F32.gguf", keys=keys, tensors=tensors, split_max_tensors=25
    )
    names = [f"big/Tiny[1]-F32-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert config_of(f"{REPO}:F32").raw["rope_parameters"]["divisors"] == list(range(1, 17))
    assert not hub.downloads and {name for name, _ in hub.peeks} == set(names)
    assert not knows_ranges or hub.peeks[0][1] < hub.files()[names[0]].stat().st_size
    fetched = fetch_weights(f"{REPO}:F32")
    assert sorted(hub.downloads) == names
    assert [f.read_bytes() for f in fetched] == [hub.files()[name].read_bytes() for name in names]


@pytest.mark.parametrize("revision", [None, "v1", "b" * 40])
def test_a_cached_model_needs_no_hub(hub, assets, revision):
    [file] = fetch_weights(MODEL, revision)
    assert file.parent.name == ("b" if revision else "a") * 40
    folder, hub.requests = fetch_metadata(MODEL, revision), 0
    shutil.rmtree(assets)
    assert (fetch_metadata(MODEL, revision), fetch_weights(MODEL, revision)) == (folder, [file])
    assert hub.requests == 0


def test_a_file_that_the_client_downloaded_is_used_and_followed(hub):
    from huggingface_hub import hf_hub_download

    for commit, length in (("a", 256), ("c", 99)):
        hub.commits["main"] = commit * 40
        write_gguf(hub.folder / "Tiny-Q8_0.gguf", keys=SHAPE | {"context_length": length})
        file, hub.requests = hf_hub_download(REPO, "Tiny-Q8_0.gguf"), 0
        assert config_of(MODEL).max_context_length == length
        assert list(map(str, fetch_weights(MODEL))) == [file] and hub.requests == 0


def test_a_repository_alone_means_its_usual_quant_even_offline(hub):
    write_gguf(hub.folder / "Tiny-Q4_K_M.gguf")
    for name in ("mmproj-Q4_K_M.gguf", "mtp-Q4_K_M.gguf", "config.json"):
        (hub.folder / name).write_text("must not be read")
    [file] = fetch_weights(REPO)
    assert hub.downloads == [file.name] == ["Tiny-Q4_K_M.gguf"]
    hub.requests = 0
    assert fetch_weights(REPO) == [file] and config_of(REPO).num_layers == 2 and hub.requests == 0


def test_each_problem_is_named_before_any_download(hub):
    write_gguf(hub.folder / "Tiny-Q5_0.gguf", "mamba")
    assert "architecture 'mamba'" in refusal(f"{REPO}:Q5_0")
    assert "it has Tiny-Q4_0.gguf, Tiny-Q5_0.gguf, Tiny-Q8_0.gguf" in refusal(f"{REPO}:Q9")
    assert f"{REPO}:Tiny-Q4_0.gguf is not a GGUF file" in refusal(REPO)
    assert "REPO:QUANT" in refusal(f"{REPO}/Tiny-Q8_0.gguf")
    for name in ("config.json", "tokenizer.json"):
        (hub.folder / name).write_text("{}")
    for suffix in ("", ":Q8_0"):
        assert "nor a model on the hub" in refusal(f"maker/Tinny{suffix}")
        assert "no revision 'v2'" in refusal(REPO + suffix, "v2")
        hub.gated = True
        assert "is gated" in refusal(REPO + suffix)
        hub.gated = False
    assert not hub.downloads


def test_offline_and_not_cached(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "offline mode" in refusal(MODEL)
    assert hub.requests == 0


def test_of_a_safetensors_model_only_the_needed_files_are_fetched(hub):
    small = ["config.json", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
    for name in (*small, "a.safetensors", "consolidated.safetensors", "model.bin", "code.py"):
        (hub.folder / name).write_text(json.dumps({"name": name}))
    index = hub.folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "a.safetensors"}}))
    fetch_metadata(REPO, "v1")
    assert set(hub.downloads) == {*small, index.name}
    [file] = fetch_weights(REPO, "v1")
    assert hub.downloads[5:] == ["a.safetensors"]
    hub.requests = 0
    assert fetch_weights(REPO, "v1") == [file] and hub.requests == 0


def test_a_later_process_needs_neither_the_hub_nor_its_client(hub):
    # The other small files are known to be absent.
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (hub.folder / name).write_text("{}")
    folders, hub.requests = [fetch_metadata(MODEL), fetch_metadata(REPO, "v1")], 0
    program = (
        "import sys; from treadle.checkpoint.model_files import fetch_metadata as fetch;"
        f"print(fetch({MODEL!r}), fetch({REPO!r}, 'v1'), 'huggingface_hub' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == [*map(str, folders), "False"] and hub.requests == 0


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "/a"},
        {"XDG_CACHE_HOME": "/a", "HF_HOME": "~/b"},
        {"HF_HOME": "/b", "HUGGINGFACE_HUB_CACHE": "/c", "HUGGINGFACE_ASSETS_CACHE": "$HOME/d"},
        {"HUGGINGFACE_HUB_CACHE": "/c", "HF_HUB_CACHE": "/e", "HF_ASSETS_CACHE": "/f"},
    ],
)
def test_the_caches_are_where_the_client_has_them(variables, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(os, "environ", {"HOME": "/home/someone", **variables})
    client = runpy.run_path(constants.__file__)
    assert str(cache_folder("hub")) == client["HF_HUB_CACHE"]
    assert str(cache_folder("assets")) == client["HF_ASSETS_CACHE"]
