"""The units that sizes are counted in."""

PAGE_SIZE = 16  # tokens per KV page
MIB = 2**20
GIB = 2**30


def round_up(value: int, step: int = PAGE_SIZE) -> int:
    return value + -value % step


def format_bytes(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"
