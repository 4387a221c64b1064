"""The GPU that these tests use: a real one if they may see it, or else a stand-in on the CPU."""

import os

import torch

from treadle.backends.torch.device import CudaDevice, Device

IS_REAL = bool(os.environ.get("TREADLE_TEST_GPU"))
# Triton's interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * IS_REAL]


class StandInGpu(Device):
    """Runs the kernels in Triton's interpreter. Like a graph, a replay reuses its output."""

    is_gpu = True

    def capture(self, forward):
        output = forward()

        def replay():
            return output.copy_(forward())

        return replay


def new_gpu():
    return CudaDevice("cuda:0") if IS_REAL else StandInGpu()
