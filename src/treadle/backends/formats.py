"""The number formats that checkpoints store. `csrc/runtime/source.cpp` says how each unpacks."""

from typing import NamedTuple


class StoredFormat(NamedTuple):
    block_values: int
    block_bytes: int
    torch_name: str | None = None  # of a float type, as `config.json` and `--dtype` spell it too

    @property
    def is_float(self) -> bool:
        return self.block_values == 1


# By the names that safetensors and GGUF give them, in lower case.
FORMATS = {
    "f32": StoredFormat(1, 4, "float32"),
    "f16": StoredFormat(1, 2, "float16"),
    "bf16": StoredFormat(1, 2, "bfloat16"),
    "q8_0": StoredFormat(32, 34),
    "q4_0": StoredFormat(32, 18),
    "q4_1": StoredFormat(32, 20),
    "q5_0": StoredFormat(32, 22),
    "q5_1": StoredFormat(32, 24),
    "q2_k": StoredFormat(256, 84),
    "q3_k": StoredFormat(256, 110),
    "q4_k": StoredFormat(256, 144),
    "q5_k": StoredFormat(256, 176),
    "q6_k": StoredFormat(256, 210),
}
FLOAT_TYPES = {it.torch_name: name for name, it in FORMATS.items() if it.torch_name}
