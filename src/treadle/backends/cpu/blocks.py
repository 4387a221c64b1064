"""The native readers of block types, and the grids that some of them need."""

from functools import cache

from treadle.backends.cpu import _native
from treadle.backends.formats import FORMATS, base_type


def dequantize(data: memoryview, dtype: str, columns: int) -> memoryview:
    load_grid(dtype)
    return memoryview(_native.to_floats(data, dtype, columns))


@cache
def load_grid(dtype: str) -> None:
    """An entry has each value's place among the grid's magnitudes: see `Grid` in `kernels.h`."""
    name = base_type(dtype)
    if not (width := FORMATS[name].grid_values):
        return
    import numpy as np
    from gguf import quants

    kind = getattr(quants, name.upper())
    kind.init_grid()
    places = np.searchsorted(kind.grid_map, kind.grid.reshape(-1, width))
    shifts = (0, 8, 4, 12) if width == 4 else range(0, 16, 2)
    _native.set_grid(name, (places << np.array(shifts)).sum(axis=1).tolist())
