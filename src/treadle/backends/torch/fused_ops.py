"""The op set on CUDA. No op here reads a tensor on the host, so a graph can capture them all."""

from torch import Tensor

from treadle.backends.interface import Activation, Attention, Norm
from treadle.backends.torch.caches import KvCache, StateCache
from treadle.backends.torch.kernels.attention import attend
from treadle.backends.torch.kernels.delta_rule import delta_rule
from treadle.backends.torch.kernels.experts import run_experts
from treadle.backends.torch.kernels.rope import rotate_and_store
from treadle.backends.torch.kernels.rows import add_and_norm, gate
from treadle.backends.torch.ops import Angles, TorchOps
from treadle.backends.torch.packer import TorchExperts


class FusedOps(TorchOps):
    def norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return add_and_norm(x, residual, norm)

    def gate(self, x: Tensor, activation: Activation | None) -> Tensor:
        return gate(x, activation)

    def rotate_and_store(
        self, x: Tensor, kv: KvCache, attention: Attention, angles: Angles | None
    ) -> Tensor:
        return rotate_and_store(x, self._batch, kv, attention, angles)

    def attend(self, queries: Tensor, kv: KvCache, scale: float, sinks: Tensor | None) -> Tensor:
        return attend(queries, self._batch, kv, scale, self._device, sinks)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: StateCache
    ) -> Tensor:
        return delta_rule((q, k, v, decay, beta), self._batch, state)

    def run_experts(self, x: Tensor, chosen: Tensor, experts: TorchExperts) -> Tensor:
        return run_experts(x, chosen, experts)
