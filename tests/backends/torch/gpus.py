"""The GPU that these tests use: a real one if they may see it, or else a stand-in on the CPU."""

import os

import torch
import triton
from triton.runtime import interpreter

from treadle.backends.torch.device import CudaDevice, Device

IS_REAL = bool(os.environ.get("TREADLE_TEST_GPU"))
# Triton's interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * IS_REAL]

if triton.__version__.startswith("3.6."):
    # Its interpreter takes a loop's bounds by `int(array)`, which today's NumPy refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index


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
