"""Which back end and device to use, and what memory they offer. It never imports torch."""

import copy
import functools
import importlib.util
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from treadle import system
from treadle.args.flags import dashed
from treadle.args.server_args import Args, ServerArgs
from treadle.backends.execution import GPU_FORWARD_ROWS, GPU_LOGIT_ROWS
from treadle.errors import ConfigError, install_hint
from treadle.models.model_config import ModelConfig
from treadle.planner.drafts import settle_speculation
from treadle.planner.footprint import default_kv_dtype, has_quantized_file, whole_rows
from treadle.units import GIB

logger = logging.getLogger(__name__)

DEFAULT_MEM_FRACTION = 0.88
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's
_OLDEST_CAPABILITY = 8
_PROBE_SECONDS = 300
# It runs in a process of its own, as a CUDA context would take memory and would not survive a fork.
_PROBE = """
import json, sys
from torch import cuda
count = min(cuda.device_count(), int(sys.argv[1])) if cuda.is_available() else 0
print(json.dumps([[*cuda.mem_get_info(i), cuda.get_device_capability(i)[0]] for i in range(count)]))
"""
_NEEDS = {
    "disable_overlap_schedule": ("backend", "torch"),
    "mem_fraction_static": ("device", "cuda"),
    "disable_cuda_graph": ("device", "cuda"),
    "quantization": ("backend", "cpu"),
    "weight_cache_dir": ("backend", "cpu"),
    "weight_cache_gb": ("backend", "cpu"),
    "prompt_cache_dir": ("backend", "cpu"),
    "kv_cache_dtype": ("backend", "cpu"),
}


class Gpu(NamedTuple):
    free_bytes: int  # beside a CUDA context
    total_bytes: int
    capability: int


def choose_backend(server_args: Args, model: ModelConfig, *, runs_here: bool = True) -> Args:
    """Return a copy with `backend`, `device` and the dtypes settled, or raise `ConfigError`."""
    args = copy.copy(server_args)
    find_gpus.cache_clear()  # free memory may have changed since another engine was planned
    if args.backend == "cpu" and args.device == "cuda":
        raise ConfigError("--device cuda needs --backend torch: drop --backend cpu")
    cpu_only = [
        f"{dashed(name)} {value}"
        for name in ("quantization", "kv_cache_dtype", "speculative_draft_model_path")
        if (value := getattr(args, name)) not in (None, "auto", "float16")
    ]
    is_cpu_implied = bool(cpu_only) and not (args.backend or args.device)
    if is_cpu_implied:
        args.backend = "cpu"
    if args.device is None:
        args.device = "cuda" if args.backend != "cpu" and _has_usable_gpu(args) else "cpu"
    args.backend = args.backend or ("torch" if args.device == "cuda" else "cpu")
    for name, (setting, value) in _NEEDS.items():
        if getattr(args, name) not in (None, False, "auto") and getattr(args, setting) != value:
            raise ConfigError(
                f"{dashed(name)} works only with --{setting} {value}, and the {setting} is "
                f"{getattr(args, setting)}: drop {dashed(name)} or use --{setting} {value}"
            )
    if args.backend == "cpu":
        _check_cpu_dtype(args, model)
    if runs_here and args.uses_torch and not _is_installed("torch"):
        flags = "--backend torch and --device cuda" if args.backend == "torch" else "--tp and --pp"
        raise ConfigError(f"{flags} need PyTorch: {install_hint('torch')}")
    if args.backend == "torch" and args.dtype == "auto":
        half = "float16" if model.dtype == "float16" else "bfloat16"
        args.dtype = half if args.device == "cuda" else "float32"  # type: ignore[assignment]
    if args.backend == "cpu" and args.kv_cache_dtype == "auto" and not model.reads_whole_texts:
        args.kv_cache_dtype = default_kv_dtype(args, model)
    if is_cpu_implied and _may_have_gpu():
        logger.warning("using the CPU back end, not the GPU, as only it has %s", cpu_only[0])
    return settle_speculation(args, model)


def _check_cpu_dtype(args: ServerArgs, model: ModelConfig) -> None:
    """There it chooses the arithmetic of weights that are floats."""
    if args.dtype == "float16":
        raise ConfigError(
            "--dtype float16 works only with --backend torch, and the backend is cpu: drop "
            "--dtype, or use --dtype bfloat16 or --backend torch"
        )
    if args.dtype != "auto" and args.quantization:
        raise ConfigError("--quantization sets the arithmetic too: drop it or --dtype")
    if args.dtype != "auto" and has_quantized_file(args, model):
        raise ConfigError("this file is quantized, which sets its arithmetic: drop --dtype")


def memory_for_plan(args: ServerArgs, model: ModelConfig) -> int:
    """This machine's memory, or on CUDA what one GPU has for weights and caches."""
    if args.device != "cuda":
        return system.available_memory()
    fraction, working = args.mem_fraction_static or DEFAULT_MEM_FRACTION, working_bytes(args, model)
    room = min(
        min(int(gpu.total_bytes * fraction), gpu.free_bytes - working) for gpu in _gpus_for(args)
    )
    return max(room, 0)


def working_bytes(args: ServerArgs, model: ModelConfig) -> int:
    """A bound on what a GPU holds besides weights and caches."""
    widest = max(
        2 * max(layer.mlp_size, layer.expert_size * min(layer.experts, 8))
        + 4 * layer.heads * layer.cache.head_dim
        for layer in model.layers
    )
    activations = (
        max(GPU_FORWARD_ROWS, whole_rows(args, model)) * 3 * (4 * model.hidden_size + widest)
    )
    sampling = GPU_LOGIT_ROWS * model.vocab_size * 80  # the logits, their copies and a sort
    libraries = GIB * (2 if args.tp_size * args.pp_size > 1 else 1)  # cuBLAS, graphs and NCCL
    return activations * (4 if args.dtype == "float32" else 2) + sampling + libraries


@functools.cache
def find_gpus(most: int) -> tuple[Gpu, ...]:
    """The first GPUs that PyTorch sees. Asking takes seconds."""
    command = [sys.executable, "-P", "-c", _PROBE, str(most)]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
        if not probe.returncode:
            return tuple(Gpu(*gpu) for gpu in json.loads(probe.stdout.splitlines()[-1]))
        errors = [line for line in probe.stderr.splitlines() if "Error" in line]
        reason = errors[-1] if errors else f"exit status {probe.returncode}"
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_PROBE_SECONDS} s"
    raise ConfigError(
        f"PyTorch cannot open the GPU ({reason}): set CUDA_VISIBLE_DEVICES, or use --backend cpu"
    )


def _has_usable_gpu(args: ServerArgs) -> bool:
    if not _may_have_gpu() or not _is_installed("torch") or not _is_installed("triton"):
        return False
    gpus = find_gpus(args.num_local_ranks)
    return bool(gpus) and gpus[0].capability >= _OLDEST_CAPABILITY


def _may_have_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not is_hidden and any(path.exists() for path in _DRIVER_FILES)


def _gpus_for(args: ServerArgs) -> tuple[Gpu, ...]:
    """The GPUs of this machine's ranks, one each."""
    needed = args.num_local_ranks
    if not _may_have_gpu():
        raise ConfigError("--device cuda: this machine shows no NVIDIA GPU; use --device cpu")
    if not _is_installed("triton"):
        raise ConfigError(f"--device cuda needs Triton: {install_hint('torch')}")
    gpus = find_gpus(needed)
    if not gpus:
        raise ConfigError("--device cuda: PyTorch sees no GPU; install a build of it for CUDA")
    if len(gpus) < needed:
        raise ConfigError(f"{needed} ranks need a GPU each, and this machine shows {len(gpus)}")
    if min(gpu.capability for gpu in gpus) < _OLDEST_CAPABILITY:
        raise ConfigError("--device cuda needs compute capability 8.0 or more; use --device cpu")
    return gpus


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
