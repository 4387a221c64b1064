"""Each Triton kernel against its plain PyTorch reference."""

import random

import numpy as np
import pytest
import torch

from tests.backends.torch.gpus import DTYPES, IS_REAL, new_gpu
from treadle.backends.execution import Pools, Span
from treadle.backends.interface import Attention, DeltaNet, Norm, Rope
from treadle.backends.layer_cache import LayerCache
from treadle.backends.torch.batch import Batch, lay_out
from treadle.backends.torch.caches import Caches
from treadle.backends.torch.fused_ops import FusedOps
from treadle.backends.torch.ops import TorchOps
from treadle.backends.torch.packer import TorchExperts
from treadle.units import PAGE_SIZE

GPU = new_gpu()
PAGES = 120
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
REAL_SIZES = [  # too slow for the interpreter
    (16, 8, 128, 64, 0, True, [(900, 901), (0, 300), (250, 600)]),
    (8, 1, 256, 128, 512, True, [(900, 901), (600, 900)]),
    (32, 4, 512, 256, 0, False, [(900, 901), (100, 400)]),
]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(GPU.name, dtype)


def rms(width):
    return Norm(1 + noise(width, scale=0.2), 1e-5)


def assert_close(found, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def make_spans(ranges, window=0):
    """Scattered pages for these (start, end) ranges. Those before the window are missing."""
    free, spans = random.Random(0).sample(range(PAGES), PAGES), []
    for slot, (start, end) in enumerate(ranges):
        pages = [free.pop() for _ in range(0, end, PAGE_SIZE)]
        gone = max(start - window + 1, 0) // PAGE_SIZE if window else 0
        window_pages = [-1] * gone + [PAGES - 1 - page for page in pages[gone:]]
        spans.append(Span([0] * (end - start), start, pages, window_pages, len(ranges) - 1 - slot))
    return spans


def both_ops(layers=(), spans=None, dtype=torch.float32):
    """The kernels and the reference, each on caches of its own, where what is unwritten is NaN."""
    spans = spans or make_spans([(0, 1)])
    batch = Batch(GPU.upload(lay_out(spans, [0]), np.int32), [len(s.token_ids) for s in spans], 1)
    caches = [Caches(layers, Pools(PAGES, PAGES, len(spans)), GPU.name, dtype) for _ in range(2)]
    for tensor, twin in zip(*map(tensors_of, caches), strict=True):
        twin.copy_(tensor.fill_(torch.nan))
    for layer, kv in caches[0].kv.items():
        for span in spans:
            start, table = span.start, span.window_pages if kv.window else span.pages
            seen = range(max(start - kv.window + 1, 0) if kv.window else 0, start)
            slots = [table[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in seen]
            for name in ("keys", "values"):
                past = noise(len(slots), *kv.keys.shape[1:], dtype=dtype)
                getattr(kv, name)[slots] = getattr(caches[1].kv[layer], name)[slots] = past
    for layer, state in caches[0].states.items():
        for slot in (span.state_slot for span in spans if span.start):
            for name in ("matrices", "tails"):
                past = noise(*getattr(state, name).shape[1:])
                getattr(state, name)[slot] = getattr(caches[1].states[layer], name)[slot] = past
    return FusedOps(batch, caches[0], GPU), TorchOps(batch, caches[1], GPU), caches


def tensors_of(caches):
    paged = [tensor for kv in caches.kv.values() for tensor in (kv.keys, kv.values)]
    return paged + [t for state in caches.states.values() for t in (state.matrices, state.tails)]


@each_dtype
@pytest.mark.parametrize("width", [1, 72, 1030])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norm(dtype, width, has_residual, has_bias):
    fused, plain, _ = both_ops()
    x, residual = noise(3, width, dtype=dtype) + 1, noise(3, width, dtype=dtype)
    inputs = x, residual if has_residual else None
    norm = Norm(noise(width), 1e-3, noise(width) if has_bias else None)
    assert_close(fused.norm(*inputs, norm), plain.norm(*inputs, norm), dtype)


@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid", None])
def test_gate(dtype, activation):
    fused, plain, _ = both_ops()
    x = noise(3, 2 * 1100, dtype=dtype, scale=2)
    assert_close(fused.gate(x, activation), plain.gate(x, activation), dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "pairs", "window", "extras", "ranges"),
    [
        # Decoding: the first token, a page's edge, and enough keys for two and three splits.
        (3, 1, 24, 12, 0, False, [(0, 1), (16, 17), (256, 257), (600, 601)]),
        (2, 2, 20, 0, 300, False, [(700, 701), (5, 6)]),
        # Prompts: fresh, longer than a tile, resumed, and a lone token among them.
        (2, 1, 32, 4, 0, True, [(40, 41), (0, 7), (3, 4), (130, 135)]),
        (1, 1, 20, 10, 5, False, [(50, 120), (0, 3)]),
        (4, 2, 300, 150, 21, True, [(70, 71), (30, 33)]),
        *REAL_SIZES * IS_REAL,
    ],
)
@each_dtype
def test_attention(dtype, heads, kv_heads, width, pairs, window, extras, ranges):
    layers = [
        LayerCache("window" if window else "full", kv_heads, width, window),
        LayerCache("shared", kv_heads, width, window, source=0),
    ]
    fused, plain, caches = both_ops(layers, make_spans(ranges, window), dtype)
    rope = Rope(tuple(0.7**pair for pair in range(pairs)), 1.1) if pairs else None
    norms = [rms(width) for _ in range(3 * extras)]
    attention = Attention(heads, width**-0.5, rope, *norms, gated=extras)
    rows = sum(end - start for start, end in ranges)
    for layer in range(1 + extras):
        x = noise(rows, (heads * (1 + extras) + 2 * kv_heads * (1 - layer)) * width, dtype=dtype)
        expected = plain.attention(x, layer, attention)
        assert expected.isfinite().all()
        assert_close(fused.attention(x, layer, attention), expected, dtype)
    assert_close(*map(tensors_of, caches), dtype)


@each_dtype
def test_delta_net(dtype):
    layer = LayerCache("recurrent", 2, 12, value_heads=4, value_dim=18, conv_taps=4)
    fused, plain, caches = both_ops([layer], make_spans([(9, 10), (0, 2), (20, 25)]), dtype)
    delta_net = DeltaNet(noise(4 * layer.conv_columns), -noise(4).abs(), noise(4), rms(18))
    x = noise(8, layer.conv_columns + 4 * 18 + 2 * 4, dtype=dtype)
    expected = plain.delta_net(x, 0, delta_net)
    assert expected.isfinite().all()
    assert_close(fused.delta_net(x, 0, delta_net), expected, dtype)
    assert_close(*map(tensors_of, caches), dtype)


@each_dtype
@pytest.mark.parametrize("rows", [1, 20, 70])
def test_experts(dtype, rows):
    fused, plain, _ = both_ops()
    gate_up, down = (noise(5, *shape, dtype=dtype, scale=0.1) for shape in ((76, 72), (72, 38)))
    scores = noise(rows, 5)
    scores[:, 1], scores[:, 3] = -50, 50  # one expert has no rows, and one more than a tile's
    inputs = noise(rows, 72, dtype=dtype), scores.topk(2)[1], TorchExperts(gate_up, down, "silu")
    assert_close(fused.run_experts(*inputs), plain.run_experts(*inputs), dtype)
