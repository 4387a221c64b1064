"""Kernels that work on each row by itself: the fused norm and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.interface import Activation, Norm

_GATE_COLUMNS = 1024


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    x, (rows, width) = x.contiguous(), x.shape
    normed, total = torch.empty_like(x), x
    if residual is not None:
        residual, total = residual.contiguous(), torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _add_and_norm[(rows,)](
        *(x, residual, norm.weight, norm.bias, normed, total, norm.eps),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return normed, total


@triton.jit
def _add_and_norm(
    x, residual, weight, bias, normed, total, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + places, inside, 0.0).to(tl.float32)
        tl.store(total + places, row, inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0)
    tl.store(normed + places, row, inside)


def gate(x: Tensor, activation: Activation | None) -> Tensor:
    """`activation(gate) * up` of `x = [gate | up]`."""
    rows, width = len(x), x.shape[1] // 2
    gated = x.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, _GATE_COLUMNS)](
        x.contiguous(), gated, ACTIVATION=activation, WIDTH=width, BLOCK=_GATE_COLUMNS
    )
    return gated


@triton.jit
def _gate(x, gated, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(x + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(x + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        gates *= tl.sigmoid(gates)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        gates *= tl.sigmoid(1.5957691216057308 * (gates + 0.044715 * gates * gates * gates))
    elif ACTIVATION == "gelu":
        gates *= 0.5 + 0.5 * tl.erf(gates * 0.7071067811865476)
    elif ACTIVATION == "relu":
        gates = tl.maximum(gates, 0.0)
    elif ACTIVATION == "sigmoid":
        gates = tl.sigmoid(gates)
    elif ACTIVATION == "clamped_swiglu":
        gates = tl.minimum(gates, 7.0)
        gates *= tl.sigmoid(1.702 * gates)
        ups = tl.minimum(tl.maximum(ups, -7.0), 7.0) + 1
    tl.store(gated + row * WIDTH + columns, gates * ups, inside)
