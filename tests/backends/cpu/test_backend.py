"""The choice of kernels, and the checks between Python and them."""

import platform
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.backends.cpu.test_kernel_builds import require
from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Activation, Buffer, Format, Scope
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.blocks import load_grid
from treadle.backends.cpu.kernels import KERNELS_VARIABLE, choose_kernels
from treadle.backends.execution import Pools, Span
from treadle.backends.formats import FORMATS
from treadle.errors import ConfigError
from treadle.models.loader import model_builder
from treadle.models.model_config import load_model_config

WITH_DOT_PRODUCT = set(_native.usable_kernels()) - {"avx512bw", "avx2", "portable"}


def load(folder, quantization=None, kv_dtype="float16"):
    config = load_model_config(folder)
    backend = CpuBackend(config.layer_caches, Pools(4, kv_dtype=kv_dtype), 2, quantization)
    backend.load(model_builder(config, str(folder), None))
    return backend


def last_logits(backend):
    backend.forward([Span(list(range(100, 140)), 0, [2, 0, 3])], [39])
    backend.logits(0, 1)
    logits = backend._head.logits
    return np.array(logits.floats()[: logits.width])


@pytest.mark.parametrize("kernels", _native.usable_kernels())
@pytest.mark.parametrize(
    ("quantization", "loss"), [(None, 1e-4), ("bfloat16", 0.04), ("int8", 0.07), ("int4", 0.25)]
)
def test_the_environment_forces_kernels_and_each_is_accurate(
    tiny_model, monkeypatch, kernels, quantization, loss
):
    # Against unquantized logits, since CPUs with a dot product instruction round more finely.
    monkeypatch.setenv(KERNELS_VARIABLE, "portable")
    exact = last_logits(load(tiny_model))
    assert exact.std() > 1
    monkeypatch.setenv(KERNELS_VARIABLE, f" {kernels.upper()} ")
    backend = load(tiny_model, quantization)
    assert backend.describe()["kernels"] == kernels
    error = np.abs(last_logits(backend) - exact) / exact.std()
    assert np.sqrt(np.mean(error**2)) < loss
    assert (error.max() > 1e-3) == bool(quantization)
    assert error.max() < 5 * loss


@pytest.mark.skipif(len(WITH_DOT_PRODUCT) < 2, reason="needs two such instruction sets")
@pytest.mark.parametrize("kv_dtype", ["float16", "int16", "int8"])
def test_int8_has_the_same_bits_with_any_dot_product_instruction(tiny_model, monkeypatch, kv_dtype):
    results = set()
    for name in WITH_DOT_PRODUCT:
        monkeypatch.setenv(KERNELS_VARIABLE, name)
        results.add(last_logits(load(tiny_model, "int8", kv_dtype)).tobytes())
    assert len(results) == 1


def test_kernels_that_cannot_run_are_refused(monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "sse9")
    with pytest.raises(ConfigError, match=r"'sse9'; this CPU can run .*portable"):
        choose_kernels()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64 CPUs")
@pytest.mark.parametrize(("cpu", "kernels"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_this_build_runs_on_older_cpus(cpu, kernels):
    require(shutil.which("qemu-x86_64"), "qemu-user")
    script = """
from treadle.backends.cpu._native import *
from treadle.backends.execution import Span
cpu = Cpu(usable_kernels()[0], 2)
matrix = Matrix(cpu, Arena(), MatrixSpec(1, 2, Format.int8, [], Activation.none, False))
matrix.fill(0, bytes.fromhex("803f803f"), "bf16")
program, x, y = Program(cpu, 1), Buffer(1, 2), Buffer(1, 1)
x.floats()[0] = x.floats()[1] = 3.0
program.linear(Scope.tokens, x, matrix, y)
program.run([Span([0])], [])
print(usable_kernels()[0], round(y.floats()[0]))
"""
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == [kernels, "6"]


@pytest.mark.parametrize(
    ("span", "wanted", "message"),
    [
        (Span([1], 0, [4]), [], "page is outside"),
        (Span([1], 0, [-1]), [], "page is outside"),
        (Span([1], 16, [0]), [], "too few pages"),
        (Span([1], -1, [0]), [], "position"),
        (Span([-1], 0, [0]), [], "token id"),
        (Span([1] * 400, 0, [0] * 25), [], "too large"),
        (Span([1], 0, [0]), [10**6], "taken row"),
    ],
)
def test_a_bad_batch_is_refused_and_harms_nothing(tiny_model, span, wanted, message):
    backend = load(tiny_model)
    before = last_logits(backend)
    with pytest.raises(ValueError, match=message):
        backend.forward([span], wanted)
    assert np.array_equal(last_logits(backend), before)


def test_shapes_are_checked():
    cpu = _native.Cpu("portable", 1)
    spec = _native.MatrixSpec(3, 5, Format.bf16, [], Activation.none, False)
    matrix, program = _native.Matrix(cpu, _native.Arena(), spec), _native.Program(cpu, 4)
    for call, message in [
        (lambda: matrix.fill(0, bytes(12), "bf16"), "whole rows"),
        (lambda: matrix.fill(2, bytes(20), "bf16"), "outside the matrix"),
        (lambda: matrix.fill(0, bytes(20), "f32"), "another float type"),
        (lambda: matrix.set_bias([1.0]), "one value per row"),
        (lambda: program.linear(Scope.tokens, Buffer(4, 6), matrix, Buffer(4, 3)), "wrong width"),
        (lambda: program.linear(Scope.tokens, Buffer(3, 5), matrix, Buffer(4, 3)), "too few rows"),
        (lambda: program.columns(Scope.tokens, Buffer(4, 5), 3, Buffer(4, 3)), "outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", FORMATS)
def test_python_the_kernels_and_gguf_agree_on_a_format(name):
    stored = FORMATS[name]
    if stored.gguf_number is not None and name != "q2_0":  # which the package lacks
        kind = gguf.GGMLQuantizationType[name.upper()]
        assert stored[:3] == (*gguf.GGML_QUANT_SIZES[kind], kind)
    load_grid(name)
    spec = _native.MatrixSpec(2, stored.block_values, Format.f32, [], Activation.none, False)
    matrix = _native.Matrix(_native.Cpu("portable", 1), _native.Arena(), spec)
    matrix.fill(1, bytes(stored.block_bytes), name)
    with pytest.raises(ValueError, match="outside the matrix"):
        matrix.fill(1, bytes(2 * stored.block_bytes), name)
