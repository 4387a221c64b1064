"""Every kernel compiles for real GPUs, at the sizes of real models. This needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import treadle.backends.torch.kernels
from tests.backends.torch.gpus import IS_REAL

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 have less than sm_80


def test_every_kernel_compiles_for_sm_80_and_sm_90():
    folder = Path(treadle.backends.torch.kernels.__file__).parent
    sources = "".join(path.read_text() for path in folder.glob("*.py"))
    launched = set(re.findall(r"^    +(_\w+)\[", sources, re.MULTILINE))
    shapes = [] if IS_REAL else ["qwen3"]  # all of them take a minute
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_kernels.py"), *shapes],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    expected = {(name, target) for name in launched for target in SHARED_MEMORY}
    assert {(name, target) for name, target, *_ in compiled} == expected
    for name, target, code_bytes, shared_bytes in compiled:
        assert code_bytes > 0 and shared_bytes <= SHARED_MEMORY[target], name
