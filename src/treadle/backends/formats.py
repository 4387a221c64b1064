"""The number formats that checkpoints store. `csrc/runtime/blocks.cpp` says how each unpacks.

A block type's name may be followed by a slash and a span, which is then its size of block:
- Below the type's own size, each span has the whole block that it lies in, and then a byte that
  says which span of it is meant. So a matrix can be cut inside a block and lose nothing.
- Above it, the span's blocks all have the same scale and offset, which are then held only once.
"""

from typing import NamedTuple

GROUP_VALUES = 32  # no block can be cut finer
SPANS = (32, 64, 128, 256)
# Floats that a checkpoint has in 8 bits or fewer, in a way that the kernels do not multiply.
DEQUANTIZED = "dequantized"


class StoredFormat(NamedTuple):
    block_values: int
    block_bytes: int
    gguf_number: int | None = None
    torch_name: str | None = None  # of a float type, as `config.json` and `--dtype` spell it too
    grid_values: int = 0  # in each entry of its grid, if its codes come from one

    @property
    def is_float(self) -> bool:
        return self.block_values == 1

    @property
    def is_quantized(self) -> bool:
        return not self.torch_name


# By the names that safetensors and GGUF give them, in lower case.
FORMATS = {
    "f32": StoredFormat(1, 4, 0, "float32"),
    "f16": StoredFormat(1, 2, 1, "float16"),
    "bf16": StoredFormat(1, 2, 30, "bfloat16"),
    DEQUANTIZED: StoredFormat(1, 4),
    "q8_0": StoredFormat(32, 34, 8),
    "u8_1": StoredFormat(32, 36),  # f16 scale and offset, and unsigned bytes
    "q4_0": StoredFormat(32, 18, 2),
    "q4_1": StoredFormat(32, 20, 3),
    "q5_0": StoredFormat(32, 22, 6),
    "q5_1": StoredFormat(32, 24, 7),
    "q2_k": StoredFormat(256, 84, 10),
    "q3_k": StoredFormat(256, 110, 11),
    "q4_k": StoredFormat(256, 144, 12),
    "q5_k": StoredFormat(256, 176, 13),
    "q6_k": StoredFormat(256, 210, 14),
    "iq4_nl": StoredFormat(32, 18, 20),
    "iq4_xs": StoredFormat(256, 136, 23),
    "mxfp4": StoredFormat(32, 17, 39),
    "iq3_xxs": StoredFormat(256, 98, 18, grid_values=4),
    "iq3_s": StoredFormat(256, 110, 21, grid_values=4),
    "iq2_xxs": StoredFormat(256, 66, 16, grid_values=8),
    "iq2_xs": StoredFormat(256, 74, 17, grid_values=8),
    "iq2_s": StoredFormat(256, 82, 22, grid_values=8),
    "iq1_s": StoredFormat(256, 50, 19, grid_values=8),
    "iq1_m": StoredFormat(256, 56, 29, grid_values=8),
    "tq1_0": StoredFormat(256, 54, 34),
    "tq2_0": StoredFormat(256, 66, 35),
    "q1_0": StoredFormat(128, 18, 41),
    "q2_0": StoredFormat(64, 18, 42),
}
FLOAT_TYPES = {it.torch_name: name for name, it in FORMATS.items() if it.torch_name}
GGUF_TYPES = {it.gguf_number: name for name, it in FORMATS.items() if it.gguf_number is not None}


def base_type(dtype: str) -> str:
    return dtype.partition("/")[0]


def with_span(dtype: str, span: int) -> str:
    base = base_type(dtype)
    return base if span == FORMATS[base].block_values else f"{base}/{span}"


FORMATS |= {
    f"{name}/{span}": StoredFormat(span, it.block_bytes + 1)
    for name, it in FORMATS.items()
    for span in SPANS
    if span < it.block_values
} | {
    f"{name}/{span}": StoredFormat(span, FORMATS[name].block_bytes * span // GROUP_VALUES)
    for name in ("q4_0", "q4_1", "q8_0", "u8_1")
    for span in SPANS[1:]
}
