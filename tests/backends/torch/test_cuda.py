"""What only a real GPU can show: whole models in its kernels, graphs, and its memory."""

import json

import numpy as np
import pytest
import torch

from benchmarks import gpu_profile
from benchmarks.gpu import QWEN3, QWEN3_5
from tests.backends.torch.gpus import IS_REAL
from tests.models.families import CONFIGS, PROMPT, write_model
from tests.scheduler.rig import request
from treadle.args.server_args import ServerArgs
from treadle.backends.execution import GPU_FORWARD_ROWS
from treadle.messages import LogprobOptions
from treadle.models.model_config import load_model_config
from treadle.planner.devices import choose_backend, memory_for_plan, working_bytes
from treadle.planner.plan import make_plan
from treadle.runner.interface import Chunk
from treadle.runner.model_runner import ModelRunner
from treadle.units import MIB, PAGE_SIZE

pytestmark = pytest.mark.skipif(not IS_REAL, reason="needs a GPU")
PAGES = list(range(-(-len(PROMPT) // PAGE_SIZE)))
DECODED = 6


def load(folder, dtype, **options):
    pools = {"num_pages": len(PAGES), "num_window_pages": len(PAGES), "num_state_slots": 1}
    options |= {"backend": "torch", "device": "cuda:0", "dtype": dtype, "max_running_requests": 1}
    return ModelRunner(model_path=str(folder), threads=1, **pools, **options)


def score(runner):
    """The prompt's logprobs: most from one step, and the last ones from a decode step each."""
    scoring = request("a", PROMPT, 0, logprobs=LogprobOptions(prompt_start=1))
    runner.add(scoring)
    ends, logprobs = range(len(PROMPT) - 1 - DECODED, len(PROMPT)), []
    for start, end in zip([0, *ends], ends, strict=False):
        chunk = Chunk(
            scoring, PROMPT, start, end, PAGES, score_from=1, window_pages=PAGES, state_slot=0
        )
        [result] = runner.submit([chunk])()
        assert not result.error
        logprobs += [token.logprob for token in result.prompt_logprobs]
    return np.array(logprobs)


@pytest.mark.parametrize("family", CONFIGS)
def test_bfloat16_stays_close_to_transformers(tmp_path, family):
    expected = write_model(tmp_path, CONFIGS[family])[range(len(PROMPT) - 1), PROMPT[1:]]
    errors = abs(score(load(tmp_path, "bfloat16")) - expected)
    # Medians, as rounding can send a token to another expert.
    assert np.median(errors) < 0.1 and np.median(errors[-DECODED:]) < 0.2


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "qwen3_5_moe"])
def test_a_graph_replays_what_the_kernels_compute(tmp_path, monkeypatch, family):
    write_model(tmp_path, CONFIGS[family])
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    expected = score(load(tmp_path, "bfloat16", cuda_graphs=False))
    assert not replays
    assert score(load(tmp_path, "bfloat16")) == pytest.approx(expected, abs=0.02)
    assert len(replays) == DECODED


@pytest.mark.parametrize("config", [QWEN3, QWEN3_5], ids=["qwen3", "qwen3_5"])
def test_the_host_queues_a_step_without_waiting_for_the_gpu(config):
    runner = gpu_profile.load(config, "cuda", requests=3, length=40)
    for step in gpu_profile.make_steps(runner, config["vocab_size"], 3, 40).values():
        torch.cuda.set_sync_debug_mode("error")
        try:
            wait = runner.submit(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [len(result.token_ids) for result in wait()] == [1, 1, 1]


@pytest.mark.parametrize("config", [QWEN3, QWEN3_5], ids=["qwen3", "qwen3_5"])
def test_the_largest_steps_fit_in_the_planned_memory(tmp_path, capsys, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, count = load_model_config(tmp_path), 512
    free_at_first = torch.cuda.mem_get_info()[0]
    limits = {"max_total_tokens": 2**15, "max_running_requests": count}
    if config is QWEN3_5:
        limits["max_running_requests"] = count = 128  # each has 19 MiB of state
    args = choose_backend(ServerArgs(str(tmp_path), load_format="dummy", **limits), model)
    plan = make_plan(args, model, memory_for_plan(args, model))
    runner = ModelRunner.from_args(plan.apply(args))

    costly = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0}
    prompts, decodes, length = [], [], GPU_FORWARD_ROWS // count
    for n in range(count):
        one = request(str(n), PROMPT[:length], 2, costly, logprobs=LogprobOptions(top=5))
        runner.add(one)
        tokens, pages = PROMPT[: length + 1], [3 * n, 3 * n + 1, 3 * n + 2]
        prompts.append(Chunk(one, one.input_ids, 0, length, pages, state_slot=n))
        decodes.append(Chunk(one, tokens, length, length + 1, pages, state_slot=n))
    for step in (prompts, decodes):
        assert all(result.token_ids for result in runner.submit(step)())

    planned = plan.memory.weights + plan.memory.kv_pool + plan.memory.states
    working = free_at_first - torch.cuda.mem_get_info()[0] - planned  # PyTorch keeps its peak
    with capsys.disabled():
        print(f"working memory: {working // MIB} of {working_bytes(args, model) // MIB} MiB")
    assert 0 < working <= working_bytes(args, model)
