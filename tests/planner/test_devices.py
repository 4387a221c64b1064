"""Choosing the back end, and a GPU's share of the plan."""

import json
import subprocess
import sys
from functools import cache

import pytest

from benchmarks.gpu import QWEN3
from treadle.args.server_args import ServerArgs
from treadle.backends.cpu import _native
from treadle.cli.main import main
from treadle.errors import ConfigError
from treadle.models.model_config import load_model_config
from treadle.planner import devices
from treadle.planner.devices import Gpu, choose_backend, memory_for_plan, working_bytes
from treadle.planner.plan import make_plan
from treadle.units import GIB

A100 = Gpu(79 * GIB, 80 * GIB, 8)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    return load_model_config(tmp_path)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(*gpus, missing=()):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(devices, "_DRIVER_FILES", [tmp_path] if gpus else [])
        monkeypatch.setattr(devices, "find_gpus", cache(lambda most: gpus[:most]))
        monkeypatch.setattr(devices, "_is_installed", lambda name: name not in missing)

    return set_up


def plan(model, **flags):
    args = choose_backend(ServerArgs("m", **flags), model)
    return args, make_plan(args, model, memory_for_plan(args, model))


@pytest.mark.parametrize(
    ("gpus", "missing", "flags", "expected"),
    [
        ([], [], {}, ("cpu", "cpu", "auto")),
        ([], [], {"backend": "torch"}, ("torch", "cpu", "float32")),
        ([A100], [], {}, ("torch", "cuda", "bfloat16")),
        ([], [], {"dtype": "bfloat16"}, ("cpu", "cpu", "bfloat16")),
        ([A100], [], {"dtype": "float32"}, ("torch", "cuda", "float32")),
        ([A100], [], {"backend": "cpu"}, ("cpu", "cpu", "auto")),
        ([A100], [], {"device": "cpu"}, ("cpu", "cpu", "auto")),
        ([A100], [], {"quantization": "int8"}, ("cpu", "cpu", "auto")),
        ([A100], ["torch"], {}, ("cpu", "cpu", "auto")),
        ([A100._replace(capability=7)], [], {}, ("cpu", "cpu", "auto")),
    ],
)
def test_the_choice(machine, model, gpus, missing, flags, expected):
    machine(*gpus, missing=missing)
    args = choose_backend(ServerArgs("m", **flags), model)
    assert (args.backend, args.device, args.dtype) == expected
    assert choose_backend(args, model) == args


@pytest.mark.parametrize(
    ("gpus", "missing", "flags", "message"),
    [
        ([], ["torch"], {"backend": "torch"}, r"pip install '\.\[torch\]'"),
        ([A100], ["torch"], {"device": "cuda"}, r"pip install '\.\[torch\]'"),
        ([], ["torch"], {"pp_size": 2}, "--tp and --pp need PyTorch"),
        ([A100], ["triton"], {"device": "cuda"}, "needs Triton"),
        ([], [], {"device": "cuda"}, "shows no NVIDIA GPU"),
        ([A100], [], {"device": "cuda", "backend": "cpu"}, "needs --backend torch"),
        ([A100], [], {"quantization": "int8", "device": "cuda"}, "only with --backend cpu"),
        ([A100], [], {"quantization": "int8", "backend": "torch"}, "only with --backend cpu"),
        ([], [], {"dtype": "float16"}, "--dtype float16 works only with --backend torch"),
        ([], [], {"dtype": "bfloat16", "quantization": "int8"}, "drop it or --dtype"),
        ([], [], {"disable_overlap_schedule": True}, "works only with --backend torch"),
        ([], [], {"backend": "torch", "mem_fraction_static": 0.5}, "only with --device cuda"),
        ([], [], {"disable_cuda_graph": True}, "only with --device cuda"),
        ([A100], [], {"tp_size": 2}, "2 ranks need a GPU each, and this machine shows 1"),
        ([A100._replace(capability=7)], [], {"device": "cuda"}, "capability 8.0"),
        ([A100], [], {"mem_fraction_static": 0.01}, "--mem-fraction-static"),
    ],
)
def test_refusals_are_one_line(machine, model, gpus, missing, flags, message):
    machine(*gpus, missing=missing)
    with pytest.raises(ConfigError, match=message) as refusal:
        plan(model, **flags)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("fraction", [None, 0.3, 1.0])
@pytest.mark.parametrize("gpu", [A100, Gpu(12 * GIB, 24 * GIB, 8)], ids=["idle", "shared"])
def test_the_pool_takes_what_the_other_costs_leave(machine, model, gpu, fraction):
    machine(gpu)
    args, planned = plan(model, mem_fraction_static=fraction)
    room = min((fraction or 0.88) * gpu.total_bytes, gpu.free_bytes - working_bytes(args, model))
    assert 0.999 * room < planned.memory.weights + planned.memory.kv_pool <= room


def test_planning_for_another_machine_needs_no_pytorch(machine, model, tmp_path, capsys):
    machine(missing=["torch"])
    assert main(["plan", str(tmp_path), "--device=cuda", "--memory-gb=20", "--tp=2"]) == 0
    assert "available on each GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpus", "flags", "is_said"),
    [([A100], [], True), ([A100], ["--backend=cpu"], False), ([], [], False)],
)
def test_quantization_says_when_it_passes_over_a_gpu(
    machine, model, tmp_path, caplog, gpus, flags, is_said
):
    machine(*gpus)
    assert main(["plan", str(tmp_path), "--quantization=int8", *flags]) == 0
    notice = "using the CPU back end, not the GPU, as only it has --quantization int8"
    assert caplog.messages == [notice] * is_said


def test_the_probe_runs_with_this_pytorch():
    assert devices.find_gpus.__wrapped__(1) == ()


def test_a_probe_that_fails_names_the_cause(monkeypatch):
    monkeypatch.setattr(devices, "_PROBE", "raise RuntimeError('CUDA is busy\\nSee the manual')")
    with pytest.raises(ConfigError, match=r"open the GPU \(RuntimeError: CUDA is busy\): set"):
        devices.find_gpus.__wrapped__(1)


def test_the_default_back_end_imports_no_torch_or_numpy(tiny_model):
    script = """
import sys
from treadle.planner.devices import choose_backend
from treadle.args.server_args import ServerArgs
from treadle.messages import Sampling, TokenizedRequest
from treadle.runner.interface import Chunk
from treadle.runner.model_runner import ModelRunner

runner = ModelRunner(model_path=sys.argv[1], threads=1, num_pages=1)
assert choose_backend(ServerArgs("m"), runner._config).backend == "cpu"
sampling = Sampling(max_new_tokens=1)
request = TokenizedRequest(key="", rid="", reply_to="", input_ids=[1], sampling=sampling)
runner.add(request)
assert runner.submit([Chunk(request, [1], 0, 1, [0])])()[0].token_ids
assert not {"torch", "triton", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tiny_model], check=True)


@pytest.mark.parametrize("kernels", _native.usable_kernels())
def test_rounded_weights_get_an_integer_cache_where_that_is_faster(model, monkeypatch, kernels):
    monkeypatch.setenv("TREADLE_CPU_KERNELS", kernels)

    def chosen(**flags):
        return choose_backend(ServerArgs("m", backend="cpu", **flags), model).kv_cache_dtype

    assert chosen() == chosen(quantization="int8", kv_cache_dtype="float16") == "float16"
    is_x86 = kernels not in ("portable", "neon", "i8mm")
    rounded = "int16" if is_x86 else "float16"
    assert chosen(quantization="int4") == chosen(dtype="bfloat16") == rounded
