"""The heads' norms, RoPE and the write to the KV cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.interface import Attention
from treadle.backends.torch.batch import Batch
from treadle.backends.torch.caches import KvCache
from treadle.units import PAGE_SIZE


def rotate_and_store(
    x: Tensor, batch: Batch, kv: KvCache, attention: Attention, angles: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Write the keys and values of `x` to the cache, and return [rows, heads, width] of q."""
    _, kv_heads, width = kv.keys.shape
    queries = x.new_empty(len(x), attention.query_heads, width)
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    block = triton.next_power_of_2(width)
    _rotate_and_store[len(x), attention.query_heads + (0 if kv.is_borrowed else 2 * kv_heads)](
        *(x.contiguous(), queries, kv.keys, kv.values),
        *(batch.positions, batch.row_spans, batch.page_offsets(kv.window), batch.pages),
        *(angles or (None, None)),
        *(norm.weight if norm else None for norm in norms),
        *(norm.eps if norm else 0.0 for norm in norms),
        ROW_WIDTH=x.shape[1],
        HEADS=attention.query_heads,
        KV_HEADS=kv_heads,
        WIDTH=width,
        PAIRS=angles[0].shape[1] if angles else 0,
        PAGE=PAGE_SIZE,
        BLOCK=block,
        num_warps=max(block // 256, 1),
    )
    return queries


@triton.jit
def _rotate_and_store(
    x, queries, keys, values,
    positions, row_spans, page_offsets, pages,
    cos, sin,
    query_weight, key_weight, value_weight, query_eps, key_eps, value_eps,
    ROW_WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PAIRS: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each row and each head of q, k and v."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = x + row * ROW_WIDTH + head * WIDTH
    if head < HEADS:
        query = queries + (row * HEADS + head) * WIDTH
        _move_head(source, query, query_weight, query_eps, cos, sin, row, WIDTH, PAIRS, BLOCK)
    else:
        position = tl.load(positions + row)
        page = tl.load(pages + tl.load(page_offsets + tl.load(row_spans + row)) + position // PAGE)
        slot = page.to(tl.int64) * PAGE + position % PAGE
        place = (slot * KV_HEADS + (head - HEADS) % KV_HEADS) * WIDTH
        if head < HEADS + KV_HEADS:
            key = keys + place
            _move_head(source, key, key_weight, key_eps, cos, sin, row, WIDTH, PAIRS, BLOCK)
        else:
            value = values + place
            _move_head(source, value, value_weight, value_eps, cos, sin, row, WIDTH, 0, BLOCK)


@triton.jit
def _move_head(
    source, target, weight, eps, cos, sin, row,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    head = tl.load(source + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(head * head) / WIDTH + eps)
        head *= scale * tl.load(weight + columns, inside, 0.0)
    if PAIRS > 0:
        turns, is_first = columns < 2 * PAIRS, columns < PAIRS
        partner_columns = tl.where(is_first, columns + PAIRS, columns - PAIRS)
        partners = tl.load(source + partner_columns, turns, 0.0).to(tl.float32)
        if weight is not None:
            partners *= scale * tl.load(weight + partner_columns, turns, 0.0)
        angles = row * PAIRS + columns % PAIRS
        partners *= tl.load(sin + angles, turns, 0.0)
        head = head * tl.load(cos + angles, turns, 1.0) + tl.where(is_first, -partners, partners)
    tl.store(target + columns, head, inside)
