"""A mixture of experts as grouped matrix products. The host never learns who chose what."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.kernels.rows import gate
from treadle.backends.torch.packer import TorchExperts

_COLUMNS = 64


def run_experts(x: Tensor, chosen: Tensor, experts: TorchExperts) -> Tensor:
    """What each row's chosen experts make of it: [rows, choices, width]."""
    sorted_experts, order = chosen.flatten().sort()
    numbers = torch.arange(len(experts.down) + 1, device=x.device)
    edges = torch.searchsorted(sorted_experts, numbers)
    inner = _products(x.contiguous(), experts.gate_up, order, edges, chosen.shape[1])
    if experts.gate_up_bias is not None:
        inner += experts.gate_up_bias[chosen.flatten()]
    outputs = _products(gate(inner, experts.activation), experts.down, order, edges, 1)
    if experts.down_bias is not None:
        outputs += experts.down_bias[chosen.flatten()]
    return outputs.view(*chosen.shape, -1)


def _products(x: Tensor, weights: Tensor, order: Tensor, edges: Tensor, repeats: int) -> Tensor:
    """Row `i` is row `i // repeats` of `x` times its expert's matrix.

    Expert `e` has the rows `order[edges[e] : edges[e + 1]]`.
    """
    experts, outputs, inputs = weights.shape
    products = x.new_empty(len(order), outputs)
    rows = 16 if len(order) <= 16 * experts else 64
    most_tiles = len(order) // rows + min(experts, len(order))
    _grouped_products[most_tiles, triton.cdiv(outputs, _COLUMNS)](
        *(x, weights, products, order, edges),
        REPEATS=repeats,
        EXPERTS=experts,
        EXPERT_BLOCK=triton.next_power_of_2(experts),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=rows,
        COLUMNS=_COLUMNS,
        DEPTH=128 // x.element_size(),
    )
    return products


@triton.jit
def _grouped_products(
    x, weights, products, order, edges,
    REPEATS: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    firsts = tl.load(edges + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(edges + experts + 1, experts < EXPERTS, 0) - firsts, ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int64))
    if expert < EXPERTS:
        own_tile = tile - tl.sum(tl.where(is_before, tiles, 0))
        ranks = tl.load(edges + expert) + own_tile * ROWS + tl.arange(0, ROWS)
        has_row = ranks < tl.load(edges + expert + 1)
        rows = tl.load(order + ranks, has_row, 0)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        has_column = columns < OUTPUTS
        lefts = x + (rows // REPEATS * INPUTS)[:, None]
        rights = weights + ((expert * OUTPUTS + columns) * INPUTS)[None, :]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, INPUTS, DEPTH):
            depths = at + tl.arange(0, DEPTH)
            inside = depths < INPUTS
            left = tl.load(lefts + depths[None, :], has_row[:, None] & inside[None, :], 0.0)
            right = tl.load(rights + depths[:, None], inside[:, None] & has_column[None, :], 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        places = rows[:, None] * OUTPUTS + columns[None, :]
        tl.store(products + places, total, has_row[:, None] & has_column[None, :])
