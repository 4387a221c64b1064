"""The native kernels read every block type as the gguf package's dequantizer does."""

from array import array
from itertools import combinations

import gguf
import numpy as np
import pytest

from tests.models.gguf.writer import BLOCK_TYPES, random_matrix
from treadle.backends.counting import CountingPacker
from treadle.backends.cpu import _native
from treadle.backends.cpu.kernels import choose_kernels
from treadle.backends.cpu.packer import CpuPacker
from treadle.backends.cpu.recorder import Recorder
from treadle.backends.execution import Span
from treadle.backends.formats import FORMATS
from treadle.backends.interface import StoredMatrix
from treadle.checkpoint.tensors import FileTensor, read_floats, take_columns

COLUMNS, TOKENS = 768, 11
MIXES = [
    *[(kind,) for kind in BLOCK_TYPES],
    *combinations(BLOCK_TYPES, 2),
    ("Q2_K", "Q3_K", "Q6_K"),
    ("Q4_K", "F16"),
    ("BF16", "Q8_0", "F32"),
]
# Their scales are fractions of the stored ones, which here fall among the subnormals of f16.
ROUNDED = ("IQ3_XXS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M")
each_kernel = pytest.mark.parametrize("kernels", _native.usable_kernels())


class Stored:
    def __init__(self, kind, rows, seed=0):
        self.dtype, self.shape = kind.lower(), (rows, COLUMNS)
        self._data = random_matrix(np.random.default_rng(seed), kind, rows, COLUMNS)
        self.values = gguf.dequantize(self._data, gguf.GGMLQuantizationType[kind])

    def slices(self):
        yield 0, self._data[:5].data.cast("B")
        yield 5, self._data[5:].data.cast("B")


def apply(kernels, parts, x, quantization=None, **options):
    """The product of `x` and the packed matrix, and the matrix's rows as an embedding has them."""
    cpu, rows = _native.Cpu(kernels, 1), sum(part.shape[0] for part in parts)
    matrix = CpuPacker(cpu, quantization).matrix(StoredMatrix(parts, **options))
    inputs = Stored("F32", rows)
    inputs._data[: len(x)] = x
    table, ops = (
        CpuPacker(cpu, None).matrix(StoredMatrix([inputs])),
        Recorder(cpu, rows, None, None),
    )
    slots = (
        ops.linear(ops.embed(table), matrix),
        ops.embed(matrix._replace(segments=matrix.segments[:1])),
    )
    ops.program.run([Span(list(range(rows)))], [])
    product, embedded = (
        np.frombuffer(slot.buffer.floats(), np.float32).reshape(-1, slot.buffer.stride)[
            :rows, : slot.width
        ]
        for slot in slots
    )
    return product[: len(x)].copy(), embedded.copy()


def activations():
    x = np.random.default_rng(1).standard_normal((TOKENS, COLUMNS)).astype(np.float32)
    x[:, 77] *= 50  # real ones have outliers
    x[3, 64:96] = 0
    return x


def error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


@each_kernel
def test_each_type_alone_and_fused_with_every_other(kernels):
    x = activations()
    for mix in MIXES:
        parts = [Stored(kind, 21 - 7 * index, index) for index, kind in enumerate(mix)]
        values = np.concatenate([part.values for part in parts])
        product, rows = apply(kernels, parts, x, vocabulary=True)
        # Scales and offsets are rounded to f16, whose half step is 0.0005.
        most = 0.004 if set(mix) & {*ROUNDED} else 0.0012
        assert error(rows, values) < most, mix
        assert error(product, x @ values.T) < most, mix
        assert error(product, x @ rows.T) < 0.0002, mix
        coarse, _ = apply(kernels, parts, x)
        assert error(coarse, product) < 0.04, mix
        if len(mix) == 1 and mix[0] not in ROUNDED:
            assert error(rows, values) < 1e-6, mix


@each_kernel
def test_a_gated_matrix_of_two_types(kernels):
    x, gate, up = activations(), Stored("Q4_K", 19), Stored("Q5_0", 19, 1)
    product, _ = apply(kernels, [gate, up], x, activation="silu", gated=True, min_bits=16)
    gates = x @ gate.values.T
    assert error(product, gates / (1 + np.exp(-gates)) * (x @ up.values.T)) < 0.002


def test_fused_parts_keep_their_own_types_and_sizes():
    x, kernels = activations()[:7], choose_kernels()
    parts = [Stored("Q4_K", 64), Stored("Q4_K", 32, 1), Stored("Q6_K", 32, 2), Stored("F16", 7, 3)]
    bias = array("f", range(135))
    apart = np.hstack([apply(kernels, [part], x)[0] for part in parts])
    assert np.array_equal(apply(kernels, parts, x, bias=bias)[0], apart + np.float32(bias))
    packer = CountingPacker("cpu", None, "")
    packer.matrix(StoredMatrix(parts[:3]))
    assert packer.total_bytes < 1.03 * sum(part._data.nbytes for part in parts[:3])


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_blocks_are_quantized_again_as_their_values_would_be(quantization):
    x, kernels = activations(), _native.usable_kernels()[0]
    for kind in BLOCK_TYPES:
        blocks, floats = Stored(kind, 21), Stored("F32", 21)
        floats._data[:] = blocks.values
        found, expected = (apply(kernels, [part], x, quantization)[0] for part in (blocks, floats))
        assert error(found, expected) < 0.002, kind


def test_the_planner_counts_the_size_that_the_packer_takes():
    for mix in MIXES:
        packers = CpuPacker(_native.Cpu(choose_kernels(), 1), None), CountingPacker("cpu", None, "")
        parts = [Stored(kind, 64) for kind in mix]
        for packer in packers:
            packer.matrix(StoredMatrix(parts))
        assert packers[0].total_bytes == packers[1].total_bytes > 0, mix


def in_file(tmp_path, kind, rows=32):
    stored = Stored(kind, rows)
    (path := tmp_path / kind).write_bytes(stored._data.tobytes())
    return FileTensor(path, 0, stored.dtype, stored.shape), stored.values


def packed_bytes(tensor):
    packer = CountingPacker("cpu", None, "")
    packer.matrix(StoredMatrix([tensor]))
    return packer.total_bytes


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_columns_are_cut_and_reordered_inside_blocks_without_loss(tmp_path, kind):
    tensor, values = in_file(tmp_path, kind)
    assert error(np.reshape(read_floats(tensor), values.shape), values) < 1e-6
    whole = apply(choose_kernels(), [tensor], activations())[1]
    for edge in (384, 320, 96):
        moved = take_columns(tensor, range(edge, COLUMNS), range(edge))
        back = take_columns(
            moved, range(COLUMNS - edge, 736), range(736, COLUMNS), range(COLUMNS - edge)
        )
        assert np.array_equal(
            apply(choose_kernels(), [moved], activations())[1], np.roll(whole, -edge, 1)
        )
        assert read_floats(back) == read_floats(tensor)
        assert packed_bytes(moved) < (1.1 if edge == 384 else 1.35) * packed_bytes(tensor)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_types_from_q2_k_up_stay_within_15_percent_of_their_size(tmp_path, kind):
    tensor, stored = in_file(tmp_path, kind)[0], FORMATS[kind.lower()]
    bits = 8 * stored.block_bytes / stored.block_values
    assert 8 * packed_bytes(tensor) / (32 * COLUMNS) <= (1.15 * bits if bits >= 2.625 else 3.6)


@pytest.mark.parametrize(("name", "levels"), [("q1_0", (-1, 1)), ("q2_0", (-1, 0, 1, 2))])
def test_the_types_that_the_gguf_package_lacks(tmp_path, name, levels):
    random, size, bits = np.random.default_rng(0), FORMATS[name].block_values, len(levels) // 2
    codes = random.integers(0, len(levels), (32 * COLUMNS // size, size))
    scales = random.uniform(-1, 1, (len(codes), 1)).astype(np.float16)
    packed = (codes.reshape(len(codes), 16, -1) << np.arange(0, 8, bits)).sum(axis=2)
    (tmp_path / name).write_bytes(np.hstack([scales.view("u1"), packed.astype("u1")]).tobytes())
    tensor = FileTensor(tmp_path / name, 0, name, (32, COLUMNS))
    values = (np.float32(levels)[codes] * scales).reshape(tensor.shape)
    product, rows = apply(choose_kernels(), [tensor], activations(), vocabulary=True)
    assert np.array_equal(rows, values) and error(product, activations() @ values.T) < 2e-4
