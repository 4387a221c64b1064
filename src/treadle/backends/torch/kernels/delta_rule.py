"""The gated delta rule, with a slice of a head's state in registers for a whole span."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.batch import Batch
from treadle.backends.torch.caches import StateCache

_COLUMNS = 16  # the state's columns do not mix, so programs share them out


def delta_rule(inputs: tuple[Tensor, ...], batch: Batch, state: StateCache) -> Tensor:
    """Advance each span's matrices by q, k, v, the decay and beta. Return each token's `q S`."""
    _, heads, key_width, value_width = state.matrices.shape
    read = inputs[0].new_empty(len(inputs[0]), heads, value_width)
    _delta_rule[len(batch.starts), heads, triton.cdiv(value_width, _COLUMNS)](
        *(x.contiguous() for x in inputs),
        *(read, state.matrices, batch.first_rows, batch.lengths, batch.starts, batch.state_slots),
        HEADS=heads,
        KEY_HEADS=state.key_heads,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BLOCK=triton.next_power_of_2(key_width),
        COLUMNS=_COLUMNS,
        num_warps=2,
    )
    return read


@triton.jit
def _delta_rule(
    q, k, v, decay, beta, read, matrices, first_rows, lengths, starts, slots,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    span, head = tl.program_id(0), tl.program_id(1)
    lines, columns = tl.arange(0, BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    has_line, has_column = lines < KEY_WIDTH, columns < VALUE_WIDTH
    inside = has_line[:, None] & has_column[None, :]
    own = (tl.load(slots + span).to(tl.int64) * HEADS + head) * KEY_WIDTH
    places = (own + lines[:, None]) * VALUE_WIDTH + columns[None, :]
    matrix = tl.load(matrices + places, inside & (tl.load(starts + span) > 0), 0.0)
    first = tl.load(first_rows + span).to(tl.int64)
    for token in range(tl.load(lengths + span)):
        at = (first + token) * HEADS + head
        key_places = at // (HEADS // KEY_HEADS) * KEY_WIDTH + lines
        key = tl.load(k + key_places, has_line, 0.0)[:, None]
        value = tl.load(v + at * VALUE_WIDTH + columns, has_column, 0.0)
        matrix *= tl.load(decay + at)
        matrix += key * ((value - tl.sum(key * matrix, 0)) * tl.load(beta + at))[None, :]
        result = tl.sum(tl.load(q + key_places, has_line, 0.0)[:, None] * matrix, 0)
        tl.store(read + at * VALUE_WIDTH + columns, result, has_column)
    tl.store(matrices + places, matrix, inside)
