"""Runs the fused ops on tensors without data, and compiles each kernel instead of launching it.

It is a script, since a process has either Triton's interpreter or its compiler. Tensors without
data also prove that no op reads one on the host, which would break a graph's capture.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from treadle.backends.execution import Pools
from treadle.backends.interface import Attention, DeltaNet, Norm, Rope
from treadle.backends.layer_cache import LayerCache
from treadle.backends.torch.batch import Batch, lay_out
from treadle.backends.torch.caches import Caches
from treadle.backends.torch.device import Device
from treadle.backends.torch.fused_ops import FusedOps
from treadle.backends.torch.packer import TorchExperts

SHAPES = {  # the type, and the attention's query heads, KV heads, width and window
    "qwen3": (torch.bfloat16, 16, 8, 128, 0),
    "narrow": (torch.float16, 9, 3, 64, 0),
    "phi3": (torch.bfloat16, 32, 32, 96, 2047),
    "gemma_window": (torch.bfloat16, 8, 1, 256, 512),
    "gemma_full": (torch.bfloat16, 32, 4, 512, 0),
    "qwen3_float32": (torch.float32, 16, 8, 128, 0),
    "gemma_full_float32": (torch.float32, 32, 4, 512, 0),
}


def run_ops(dtype, heads, kv_heads, width, window):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def vector(size):
        return new(size, dtype=torch.float32)

    device = Device()
    device.name = "meta"
    recurrent = LayerCache("recurrent", 16, 128, value_heads=32, value_dim=128, conv_taps=4)
    layers = [LayerCache("window" if window else "full", kv_heads, width, window), recurrent]
    caches = Caches(layers, Pools(1), "meta", dtype)
    numbers = device.upload(lay_out([caches.padding(), caches.padding(99)], [0]), np.int32)
    ops = FusedOps(Batch(numbers, [1, 99], 1), caches, device)
    x, norm = new(100, 1024), Norm(vector(width), 1e-6)
    ops.norm(x, x, Norm(vector(1024), 1e-6, vector(1024) if window else None))
    sinks = vector(heads) if width == 64 else None
    attention = Attention(heads, 0.1, Rope((1.0,) * (width // 2)), norm, norm, sinks=sinks)
    ops.attention(new(100, (heads + 2 * kv_heads) * width), 0, attention)
    activation = "gelu_tanh" if window else "silu" if sinks is None else "clamped_swiglu"
    ops.moe(
        x, new(100, 32), TorchExperts(new(32, 1536, 1024), new(32, 1024, 768), activation), 8, True
    )
    conv = vector(4 * recurrent.conv_columns)
    delta_net = DeltaNet(conv, vector(32), vector(32), Norm(vector(128), 1e-6))
    ops.delta_net(new(100, recurrent.conv_columns + 32 * 130), 1, delta_net)


def main(*shapes):
    """Print each kernel's name, target, machine code size and shared memory."""
    launch = triton.JITFunction.run

    def compile_only(self, *args, **options):
        kernel = launch(self, *args, **options | {"warmup": True})
        sizes = len(kernel.asm["cubin"]), kernel.metadata.shared
        print(json.dumps([kernel.name, kernel.metadata.target.arch, *sizes]))

    triton.JITFunction.run = compile_only
    for capability in (80, 90):
        driver = SimpleNamespace(
            get_current_device=lambda number=capability: number,
            get_current_stream=lambda _: 0,
            get_current_target=lambda number=capability: GPUTarget("cuda", number, 32),
        )
        triton.runtime.driver.set_active(driver)
        for shape in shapes or SHAPES:
            run_ops(*SHAPES[shape])


if __name__ == "__main__":
    main(*sys.argv[1:])
