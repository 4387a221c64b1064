import gc
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.backends.torch.gpus import IS_REAL


@pytest.fixture(autouse=True)
def free_gpu():
    """An earlier test's graph that was collected during a capture would break that capture."""
    if IS_REAL:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def plain_reference():
    """On a GPU, PyTorch would pick among fused kernels for the attention that ours is held to."""
    with sdpa_kernel(SDPBackend.MATH) if IS_REAL else nullcontext():
        yield
