"""All that differs between running PyTorch on a CPU and on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from treadle.backends.execution import GPU_FORWARD_ROWS, GPU_LOGIT_ROWS

Forward = Callable[[], Tensor | None]


class Device:
    """The CPU, where each op is done when its call returns."""

    name = "cpu"
    is_gpu = False
    forward_rows = 512
    logit_rows = 32
    free_tokens_per_step = 8

    def stage(self, values: ArrayLike, dtype: type[np.generic]) -> Tensor:
        """Host memory from which the device can copy while the host goes on."""
        return torch.from_numpy(np.asarray(values, dtype))

    def upload(self, values: ArrayLike, dtype: type[np.generic] = np.int64) -> Tensor:
        return self.stage(values, dtype).to(self.name, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        """Start copying to the host. The returned function waits and gives nested lists."""
        return lambda: [tensor.tolist() for tensor in tensors]

    def capture(self, forward: Forward) -> Forward:
        """Make a function that repeats this one's device work, on the same memory."""
        return forward

    def forget_graphs(self) -> None:
        """Called once the captured functions have been dropped."""

    def spare_bytes(self, work: Callable[[], object]) -> int | None:
        """The memory that stays free while `work` runs; None if it is taken only when touched."""
        return None


class CudaDevice(Device):
    """One GPU. All work is queued on one stream, so it is done in the order of the calls."""

    is_gpu = True
    forward_rows = GPU_FORWARD_ROWS
    logit_rows = GPU_LOGIT_ROWS
    free_tokens_per_step = 128

    def __init__(self, name: str) -> None:
        self.name = name
        torch.cuda.set_device(name)  # Triton launches on the current device
        self._graph_memory = torch.cuda.graph_pool_handle()

    def stage(self, values: ArrayLike, dtype: type[np.generic]) -> Tensor:
        # PyTorch does not reuse pinned memory before the copies from it are done.
        return super().stage(values, dtype).pin_memory()

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        read = super().download([tensor.to("cpu", non_blocking=True) for tensor in tensors])
        copied = torch.cuda.current_stream().record_event()

        def wait() -> list[Any]:
            copied.synchronize()  # not the stream, on which the next step is queued already
            return read()

        return wait

    def capture(self, forward: Forward) -> Forward:
        forward()  # compiles kernels and sets up libraries, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # The graphs can share memory, as each one's output is used up before another runs.
        # The mode lets NCCL's watchdog thread go on with its own CUDA calls.
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            output = forward()

        def replay() -> Tensor | None:
            graph.replay()
            return output

        return replay

    def forget_graphs(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._graph_memory = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def spare_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        work()
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]  # PyTorch still holds all that `work` took


def open_device(name: str) -> Device:
    return Device() if name == "cpu" else CudaDevice(name)
