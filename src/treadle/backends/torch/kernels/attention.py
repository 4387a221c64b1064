"""Paged causal attention, with an online softmax in base 2.

A prompt's tokens are tiled by head. A decoding token is tiled by the query heads that share a KV
head, and its keys are split among several programs, so that a small batch still fills the GPU.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.batch import Batch
from treadle.backends.torch.caches import KvCache
from treadle.backends.torch.device import Device
from treadle.units import PAGE_SIZE

_LOG2_E = tl.constexpr(math.log2(math.e))
_SMALLEST_DOT = 16  # of each side of a tile
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
_DECODE_PROGRAMS = 2048  # enough for the largest GPUs
_SPLIT_KEYS = 256  # no split is shorter


def attend(
    queries: Tensor,
    batch: Batch,
    kv: KvCache,
    scale: float,
    device: Device,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, heads, width = queries.shape
    mixed = torch.empty_like(queries)
    block = max(triton.next_power_of_2(width), _SMALLEST_DOT)
    head_bytes = block * queries.element_size()
    inputs = (queries, kv.keys, kv.values, batch.pages, batch.page_offsets(kv.window), batch.starts)
    # The tiles fit the 99 KiB of shared memory that the smallest supported GPUs have.
    settings = {
        "scale": scale * math.log2(math.e),
        "HEADS": heads,
        "KV_HEADS": kv.keys.shape[1],
        "WIDTH": width,
        "WINDOW": kv.window,
        "PAGE": PAGE_SIZE,
        "BLOCK": block,
        "KEYS": _tile_side(16_384 // head_bytes),
        "num_stages": 2 if head_bytes <= 512 else 1,
        "num_warps": 4 if head_bytes <= 256 else 8,
    }
    if batch.decodes:
        _decode_in_splits(inputs, mixed[: batch.decodes], sinks, settings)
    if batch.decodes < rows:
        size = _tile_side(16_384 // head_bytes * 2)
        tiles = batch.tiles(size, device)
        _prefill[len(tiles), heads](
            *inputs, tiles, batch.first_rows, batch.lengths, sinks, mixed, ROWS=size, **settings
        )
    return mixed


def _tile_side(most: int) -> int:
    return min(max(most, _SMALLEST_DOT), 64)


def _decode_in_splits(
    inputs: tuple[Tensor, ...], mixed: Tensor, sinks: Tensor | None, settings: dict[str, float]
) -> None:
    """The number of splits follows from the batch's size alone, so a graph can hold it."""
    rows, heads, width = mixed.shape
    kv_heads = int(settings["KV_HEADS"])
    splits = min(max(_DECODE_PROGRAMS // (rows * kv_heads), _FEWEST_SPLITS), _MOST_SPLITS)
    parts = mixed.new_empty((rows, heads, splits, width), dtype=torch.float32)
    log_totals = parts.new_empty(rows, heads, splits)
    group = max(triton.next_power_of_2(heads // kv_heads), _SMALLEST_DOT)
    _decode[rows, kv_heads, splits](
        *inputs, parts, log_totals, ROWS=group, SPLIT_KEYS=_SPLIT_KEYS, **settings
    )
    _join_splits[(rows * heads,)](
        parts,
        log_totals,
        sinks,
        mixed,
        splits,
        HEADS=heads,
        WIDTH=width,
        BLOCK=settings["BLOCK"],
        SPLITS=_MOST_SPLITS,
    )


@triton.jit
def _prefill(
    queries, keys, values, pages, page_offsets, starts, tiles, first_rows, lengths, sinks, mixed,
    scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    tile, head = tl.program_id(0), tl.program_id(1)
    span, first = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    start, length = tl.load(starts + span), tl.load(lengths + span)
    tokens, columns = first + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    rows = (tl.load(first_rows + span) + tokens).to(tl.int64)
    places = (rows[:, None] * HEADS + head) * WIDTH + columns[None, :]
    inside = (tokens < length)[:, None] & (columns < WIDTH)[None, :]
    head_offset = head // (HEADS // KV_HEADS) * WIDTH
    result, log_total = _attend(
        tl.load(queries + places, inside, 0.0), start + tokens,
        keys + head_offset, values + head_offset, pages + tl.load(page_offsets + span),
        _first_seen(start + first, WINDOW), start + tl.minimum(first + ROWS, length), scale,
        KV_HEADS, WIDTH, WINDOW, PAGE, BLOCK, KEYS, ROWS,
    )  # fmt: skip
    if sinks is not None:
        result /= (1 + tl.exp2(tl.load(sinks + head) * _LOG2_E - log_total))[:, None]
    tl.store(mixed + places, result, inside)


@triton.jit
def _decode(
    queries, keys, values, pages, page_offsets, starts, parts, log_totals, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
):  # fmt: skip
    span, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    position = tl.load(starts + span)
    first = _first_seen(position, WINDOW)
    share = tl.cdiv(position + 1 - first, splits * SPLIT_KEYS) * SPLIT_KEYS
    first += split * share
    members, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    is_member = members < HEADS // KV_HEADS
    heads = span.to(tl.int64) * HEADS + kv_head * (HEADS // KV_HEADS) + members
    own = heads * splits + split
    if first <= position:
        inside = is_member[:, None] & (columns < WIDTH)[None, :]
        result, log_total = _attend(
            tl.load(queries + heads[:, None] * WIDTH + columns[None, :], inside, 0.0),
            position + tl.zeros([ROWS], tl.int32),
            keys + kv_head * WIDTH, values + kv_head * WIDTH, pages + tl.load(page_offsets + span),
            first, tl.minimum(first + share, position + 1), scale,
            KV_HEADS, WIDTH, WINDOW, PAGE, BLOCK, KEYS, ROWS,
        )  # fmt: skip
        tl.store(parts + own[:, None] * WIDTH + columns[None, :], result, inside)
        tl.store(log_totals + own, log_total, is_member)
    else:
        tl.store(log_totals + own, -float("inf"), is_member)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts, log_totals, sinks, mixed, splits,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    numbers, columns = tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    own = head * splits + numbers
    logs = tl.load(log_totals + own, numbers < splits, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    written = (logs > -float("inf"))[:, None] & (columns < WIDTH)[None, :]
    results = tl.load(parts + own[:, None] * WIDTH + columns[None, :], written, 0.0)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head % HEADS) * _LOG2_E - tl.max(logs))
    result = tl.sum(results * weights[:, None], 0) / total
    tl.store(mixed + head * WIDTH + columns, result, columns < WIDTH)


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr):
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW > 0 else position * 0


@triton.jit
def _attend(
    queries, positions, keys, values, pages, first, end, scale,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Attend over the positions from `first` to `end`, and touch no other's page or memory.

    Return the results, and the log of each row's total weight.
    """
    columns = tl.arange(0, BLOCK)
    top = tl.full([ROWS], -1e30, tl.float32)  # finite, as a row may see none of a tile's keys
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, BLOCK], tl.float32)
    for at in range(first, end, KEYS):
        seen = at + tl.arange(0, KEYS)
        slots = tl.load(pages + seen // PAGE, seen < end, 0).to(tl.int64) * PAGE + seen % PAGE
        places = slots[:, None] * (KV_HEADS * WIDTH) + columns[None, :]
        inside = (seen < end)[:, None] & (columns < WIDTH)[None, :]
        tile = tl.load(keys + places, inside, 0.0)
        scores = tl.dot(queries, tl.trans(tile), input_precision="ieee") * scale
        distances = positions[:, None] - seen[None, :]
        visible = (distances >= 0) & (seen < end)[None, :]
        if WINDOW > 0:
            visible &= distances < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        tile = tl.load(values + places, inside, 0.0)
        result *= decay[:, None]
        result = tl.dot(weights.to(tile.dtype), tile, result, input_precision="ieee")
        top = new_top
    total = tl.where(total == 0, 1.0, total)  # of a row that only pads the tile
    return result / total[:, None], top + tl.log2(total)
