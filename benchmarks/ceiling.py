"""The least time that a workload could take on this machine."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engines import PEERS, Precision
from treadle.backends.counting import CountingPacker
from treadle.backends.interface import StoredMatrix
from treadle.cli.workloads import Workload
from treadle.models.model_config import ModelConfig
from treadle.models.shard import Shard
from treadle.planner.dry_run import DryRun


@dataclass(frozen=True)
class Machine:
    read_gb_s: float
    fp32_gflop_s: float
    bf16_gflop_s: float
    int8_gop_s: float
    threads: int

    @classmethod
    def measure(cls) -> "Machine":
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "roofline"
            flags = ["-O2", "-march=native", "-fopenmp"]
            subprocess.run(["cc", *flags, PEERS / "roofline.c", "-o", program], check=True)
            return cls(**json.loads(subprocess.check_output([program])))

    def least_seconds(
        self,
        workload: Workload,
        config: ModelConfig,
        weight_bytes: int,
        precision: Precision,
        kv_bytes_per_token: float = 0,
    ) -> tuple[float, float]:
        """For the prompts, bound by arithmetic; and for decoding, by that or by reading memory."""
        in_floats = self.bf16_gflop_s if precision.arithmetic == "bfloat16" else self.fp32_gflop_s
        ops_per_second = 1e9 * (self.int8_gop_s if precision.is_quantized else in_floats)
        counts = _Parameters()
        DryRun(config).load(Shard(), counts)
        unused = _unused_expert_parameters(config)
        layer_ops = 2 * (counts.total_bytes - counts.in_tables - unused)
        head_ops = 2 * config.vocab_size * config.hidden_size
        attending = [layer for layer in config.layers if layer.cache.kind != "recurrent"]
        ops_per_position = sum(4 * layer.heads * layer.cache.head_dim for layer in attending)

        def seconds_for(start: int, count: int) -> float:
            return count * (layer_ops + ops_per_position * (start + count / 2)) / ops_per_second

        shared, own = workload.shared_tokens, workload.prompt_tokens
        steps = workload.output_tokens - 1
        prompts = seconds_for(0, shared) + workload.requests * seconds_for(shared, own)
        # Only a prompt's last token needs the last layer's output projection and MLP.
        spared_ops = 2 * _after_attention(config)
        prompts -= (shared + workload.requests * (own - 1)) * spared_ops / ops_per_second
        arithmetic = seconds_for(shared + own, steps) + (steps + 1) * head_ops / ops_per_second
        read_share = 1 - unused / counts.total_bytes
        common_bytes = weight_bytes * read_share + shared * kv_bytes_per_token
        step_bytes = common_bytes / workload.streams + (own + steps / 2) * kv_bytes_per_token
        reading = steps * step_bytes / (1e9 * self.read_gb_s)
        return prompts, workload.requests * max(arithmetic, reading)


class _Parameters(CountingPacker):
    """Counts a byte for each weight of a matrix."""

    def __init__(self) -> None:
        self.total_bytes = self.in_tables = 0

    def vector(self, values) -> None:
        pass

    def matrix(self, stored: StoredMatrix) -> None:
        self.total_bytes += self._bytes_of(stored)
        self.in_tables += self._bytes_of(stored) * stored.vocabulary

    def _bytes_of(self, stored: StoredMatrix) -> int:
        return sum(part.shape[0] * part.shape[1] for part in stored.parts)


def _after_attention(config: ModelConfig) -> int:
    """The parameters that a token meets in the last layer's output projection and gated MLP."""
    last = config.layers[-1]
    chosen = config.raw.size("num_experts_per_tok") if last.experts else 0
    widths = last.heads * last.cache.head_dim + 3 * (last.mlp_size + chosen * last.expert_size)
    return widths * config.hidden_size


def _unused_expert_parameters(config: ModelConfig) -> int:
    """The parameters that one token leaves untouched."""
    layers = [layer for layer in config.layers if layer.experts]
    chosen = config.raw.size("num_experts_per_tok") if layers else 0
    return sum(3 * (each.experts - chosen) * each.expert_size for each in layers) * (
        config.hidden_size
    )
