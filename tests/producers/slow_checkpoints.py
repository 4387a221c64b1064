"""SmolLM2, quantized by each tool or adapted by PEFT, against that tool's own logprobs."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.adapters import write_adapter
from tests.models.scoring import load, score
from tests.models.test_adapters import holding
from tests.models.test_dry_run import OPTIONS, check
from tests.models.test_quantized import FOLDER
from tests.servers import REAL_MODEL
from treadle.checkpoint.model_files import fetch_weights

PYTHON = Path(os.environ["TREADLE_PEERS"], "producers/bin/python")
BASE = fetch_weights(REAL_MODEL)[0].parent


def divergence(runner, ids, expected, **options):
    """Over the tokens that hold nearly all of the probability, with the rest as one more."""
    wanted = np.argsort(-np.exp(expected).sum(axis=0))[:1000].tolist()
    found = score(runner, ids, wanted, **options)
    exact, ours = (np.exp(np.float64(x)) for x in (expected[:, wanted], found))
    exact, ours = (np.c_[x, np.maximum(1 - x.sum(axis=1), 1e-9)] for x in (exact, ours))
    return (exact * np.log(exact / ours)).sum(axis=1).mean()


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir() if path.is_dir()))
def test_each_recipe(tmp_path, name):
    command = [PYTHON, Path(__file__).with_name("quantize.py"), BASE, tmp_path, name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    folder, ids = tmp_path / name, json.loads((tmp_path / "prompt.json").read_text())
    expected, runner = np.load(folder / "logprobs.npy"), load(folder, 2)
    ours, expanded = (
        divergence(it, ids, expected) for it in (runner, load(folder, 2, backend="torch"))
    )
    unquantized = divergence(load(BASE, 2), ids, expected)
    share = runner.describe()["weight_bytes"] / (folder / "model.safetensors").stat().st_size
    print(f"\n{name}: KL {ours:.5f}, expanded {expanded:.5f}, base {unquantized:.5f}")
    print(f"{share:.2f} of the file")
    assert ours < 0.005 and expanded < 0.001 and expanded < unquantized / 2 and share < 1.1
    check(folder, [(1, 1), (3, 1)], OPTIONS[:1])


def test_an_adapter(tmp_path):
    ids = list(range(1000, 1060))
    expected = write_adapter(BASE, tmp_path, prompt=ids, r=16, lora_alpha=16)
    runner = load(BASE, 2, **holding(tmp_path, rank=16))
    assert (
        divergence(runner, ids, expected, slots=[0])
        < 1e-4
        < 0.01
        < divergence(runner, ids, expected)
    )
