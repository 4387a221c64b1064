import gc

import pytest
import torch

from tests.backends.torch.gpus import IS_REAL


@pytest.fixture(autouse=True)
def free_gpu():
    """An earlier test's graph that was collected during a capture would break that capture."""
    if IS_REAL:
        gc.collect()
        torch.cuda.empty_cache()
