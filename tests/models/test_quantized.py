"""Safetensors that are already quantized.

Those in `quantized/` were written by llm-compressor, AutoRound and GPTQModel, through
`tests/producers/quantize.py tiny`. Each comes with its producer's own logprobs.
"""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.families import PROMPT, VOCABULARY, reference_logprobs, write_model
from tests.models.gguf.converted import GGUF_CONFIGS
from tests.models.gguf.mock_hub import REPO, running_hub
from tests.models.gguf.writer import refusal
from tests.models.scoring import check_no_bit_changes, load, score
from tests.models.test_dry_run import OPTIONS, check
from tests.models.test_shards import run_ranks
from treadle.args.server_args import ServerArgs
from treadle.backends.counting import CountingPacker
from treadle.backends.interface import StoredMatrix
from treadle.errors import ModelError
from treadle.models.model_config import fetch_supported_config
from treadle.planner.footprint import fullest

FOLDER = Path(__file__).with_name("quantized")
IDS, WANTED = json.loads((FOLDER / "prompt.json").read_text()), range(32)
each_file = pytest.mark.parametrize(
    "name", sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
)


@each_file
def test_logprobs_match_the_producers(name):
    folder, expected = FOLDER / name, np.load(FOLDER / name / "logprobs.npy")
    # The producers round each weight to 16 bits, and the kernels each activation to 8.
    for backend, most in (("torch", 0.03), ("cpu", 0.12)):
        alone = score(load(folder, backend=backend), IDS, WANTED)
        assert np.abs(alone - expected).max() < most
        shared = run_ranks(folder, 2, 1, IDS, WANTED, backend=backend)[0]
        assert np.abs(shared - expected).max() < most


@each_file
def test_the_plan_is_exact_and_near_the_files_size(name):
    check(FOLDER / name, [(1, 1), (2, 1)], [OPTIONS[0], OPTIONS[1], OPTIONS[3]])
    # Rows this short pay for scales that they lack. See the next test for usual ones.
    held = load(FOLDER / name).describe()["weight_bytes"]
    assert held < 1.2 * (FOLDER / name / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("dtype", "bits"), [("q4_0/128", 4.125), ("q4_1/128", 4.25), ("q8_0/256", 8.0625)]
)
def test_a_groups_scale_is_held_once(dtype, bits):
    packer = CountingPacker("cpu", None, "")
    packer.matrix(StoredMatrix([SimpleNamespace(dtype=dtype, shape=(1024, 1024))]))
    assert packer.total_bytes == bits * 2**20 / 8


def changed(tmp_path, name, tensors=lambda tensors: None, **settings):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    stored = {key: it.clone() for key, it in load_file(folder / "model.safetensors").items()}
    tensors(stored)
    save_file(stored, folder / "model.safetensors")
    return folder


Q = "model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("awq", {"version": "GEMV"}, "'gemv' for version"),
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' for quant_method"),
        ("gptq", {"bits": 3}, "3 for bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' for checkpoint_format"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (
            "gptq",
            {"tensors": lambda t: t.update({Q + "qweight": t[Q + "qweight"][:6]})},
            Q + "qweight",
        ),
        ("fp8-blocks", {"tensors": lambda t: t.pop(Q + "weight_scale")}, Q + "weight_scale"),
        (
            "mxfp4",
            {"tensors": lambda t: t.update({Q + "weight_scale": torch.ones(64, 4)})},
            "NVFP4",
        ),
    ],
)
def test_what_cannot_run_is_named_before_the_download(tmp_path, monkeypatch, name, changes, words):
    with running_hub(tmp_path / "repo", tmp_path / "cache", monkeypatch) as hub:
        shutil.copytree(changed(tmp_path, name, **changes), hub.folder, dirs_exist_ok=True)
        assert words in refusal(REPO)
        assert "model.safetensors" not in hub.downloads


def test_a_model_on_the_hub_is_planned_from_its_headers(tmp_path, monkeypatch):
    with running_hub(tmp_path / "repo", tmp_path / "cache", monkeypatch) as hub:
        shutil.copytree(FOLDER / "awq", hub.folder, dirs_exist_ok=True)
        planned = fullest(ServerArgs("m", backend="cpu"), fetch_supported_config(REPO)).weights
        assert "model.safetensors" not in hub.downloads
        assert planned == load(REPO).describe()["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq-act-order", {"sym": True}, "has zero points"),
        ("gptq-act-order", {"desc_act": False}, "shuffled g_idx"),
        ("gptq-act-order", {"tensors": lambda t: t[Q + "g_idx"].fill_(99)}, "not of one size"),
    ],
)
def test_a_config_that_its_tensors_contradict_is_not_believed(tmp_path, name, changes, words):
    with pytest.raises(ModelError, match=words):
        load(changed(tmp_path, name, **changes))


@each_file
def test_a_damaged_header_gives_no_other_error(tmp_path, name):
    folder, draw = shutil.copytree(FOLDER / name, tmp_path / name), random.Random(name)
    content = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(content[:8], "little")
    for _ in range(25):
        header = json.loads(content[8 : 8 + size])
        entry = header[draw.choice([key for key in header if "proj" in key])]
        count = int(np.prod(entry["shape"]))
        shapes = [
            [],
            [count],
            [1, count],
            [count, 1],
            entry["shape"][::-1],
            [0],
            [*entry["shape"], 1],
        ]
        entry |= draw.choice(
            [
                {"shape": draw.choice(shapes)},
                {"dtype": draw.choice(["U8", "I8", "I32", "F32", "F16"])},
            ]
        )
        encoded = json.dumps(header).encode()
        (folder / "model.safetensors").write_bytes(
            len(encoded).to_bytes(8, "little") + encoded + content[8 + size :]
        )
        try:
            load(folder)
        except ModelError as error:
            assert str(error).isprintable()


def write_mxfp4_experts(folder):
    """gpt-oss as it is published. No tool here writes that, but transformers reads it."""
    config, draw = GGUF_CONFIGS["gpt_oss"], torch.Generator().manual_seed(0)
    write_model(folder, config)
    tensors = {key: it.clone() for key, it in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": draw}
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(119, 122, shape, **options)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = config | {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    (folder / "config.json").write_text(json.dumps(config))


def test_gpt_oss_in_mxfp4(tmp_path):
    write_mxfp4_experts(tmp_path)
    expected = reference_logprobs(tmp_path)
    assert np.abs(run_ranks(tmp_path, 2, 1, backend="torch")[0] - expected).max() < 2e-4
    assert np.abs(score(load(tmp_path), PROMPT, range(VOCABULARY)) - expected).max() < 0.05
    check(tmp_path, [(1, 1), (2, 1)], OPTIONS[:1])
    check_no_bit_changes(lambda threads: load(tmp_path, threads))
