"""Whole steps under the real scheduler: the overlap loop, graph replay and start-up on a GPU."""

import json
from functools import cache

import pytest
import torch

from tests.adapters import write_adapter
from tests.backends.torch.gpus import IS_REAL, StandInGpu, new_gpu
from tests.models.families import CONFIGS, PROMPT, write_model
from tests.scheduler.rig import Rig, request
from treadle.backends.torch import backend, fused_ops
from treadle.backends.torch.device import Device
from treadle.backends.torch.graphs import DecodeGraphs
from treadle.backends.torch.ops import TorchOps
from treadle.errors import ConfigError, ModelError
from treadle.messages import LogprobOptions
from treadle.models.adapters import Adapters
from treadle.models.model_config import load_model_config
from treadle.runner.model_runner import ModelRunner
from treadle.units import PAGE_SIZE

PAGES, SLOTS, CONTEXT = 40, 16, 128
SAMPLINGS = [
    {},
    {"temperature": 1.0, "seed": 1, "top_p": 0.9},
    {"frequency_penalty": 2.0, "repetition_penalty": 1.3},
    {"temperature": 2.0, "seed": 2, "stop_token_ids": list(range(99)), "min_new_tokens": 6},
    {"temperature": 0.7, "seed": 3, "top_k": 9},
]
each_kind_of_cache = pytest.mark.parametrize("family", ["qwen3", "gemma4", "qwen3_5_moe"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        write_model(folder, CONFIGS[family])
        return folder

    return write


@pytest.fixture
def load(monkeypatch):
    """Interpreting the kernels is slow, so a stand-in GPU has them only on request."""

    def load(folder, device, kernels=False, **options):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "open_device", lambda name: device)
            if not (IS_REAL or kernels):
                patch.setattr(fused_ops, "FusedOps", TorchOps)
            pools = {"num_pages": PAGES, "num_window_pages": PAGES, "num_state_slots": SLOTS}
            options = {"context_length": CONTEXT, "max_running_requests": 5, **pools, **options}
            runner = ModelRunner(model_path=str(folder), threads=1, backend="torch", **options)
        kinds = {layer.kind for layer in load_model_config(folder).layer_caches}
        runner.pool_flags = {
            "max_window_tokens": PAGES * PAGE_SIZE if "window" in kinds else None,
            "max_state_slots": SLOTS if "recurrent" in kinds else None,
        }
        return runner

    return load


def mixed_requests():
    """They end at different times, so that batches of many sizes are padded."""
    return [
        request(str(n), PROMPT[n : 12 * n + 5], 30 - 5 * n, sampling, logprobs=LogprobOptions())
        for n, sampling in enumerate(SAMPLINGS)
    ]


def serve(runner, requests, pages=PAGES, **flags):
    flags = {"context_length": CONTEXT, "max_running_requests": 5, **flags}
    rig = Rig(pages, runner, chunked_prefill_size=24, **flags)
    rig.run(*requests)
    rig.turn(2)  # the idle scheduler checks its pages
    rig.close()
    return rig.replies


def assert_same(found, expected, tolerance=1e-3):
    for key, reply in expected.items():
        assert reply.token_ids and reply.finish.type != "abort"
        assert (found[key].token_ids, found[key].finish) == (reply.token_ids, reply.finish)
        logprobs = [[token.logprob for token in one.logprobs] for one in (found[key], reply)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=tolerance)


def record_events(runner):
    events, submit = [], runner.submit

    def recording(chunks):
        wait = submit(chunks)
        events.append("submit")
        return lambda: events.append("wait") or wait()

    runner.submit = recording
    return events


@each_kind_of_cache
def test_overlap_and_graphs_change_no_reply(folder_of, load, monkeypatch, family):
    expected = serve(load(folder_of(family), Device(), overlap=False), mixed_requests())
    assert expected["3"].finish.type == "stop"
    sizes, prepare = set(), DecodeGraphs.prepare

    def noting(graphs, spans, wanted_rows):
        batch, replay = prepare(graphs, spans, wanted_rows)
        sizes.add((len(spans), len(batch.token_ids)))
        return batch, replay

    monkeypatch.setattr(DecodeGraphs, "prepare", noting)
    runner = load(folder_of(family), new_gpu())
    events = record_events(runner)
    assert_same(serve(runner, mixed_requests()), expected)
    assert {(1, 1), (2, 2), (3, 4)} <= sizes
    # Each step but the first was submitted before the results of the one before it were taken.
    assert events == ["submit", *["submit", "wait"] * (len(events) // 2 - 1), "wait"]


@pytest.mark.parametrize("family", ["gpt_oss", "ministral3", "lfm2"])
def test_the_kernels_have_sinks_biases_growth_and_adapters(folder_of, load, tmp_path, family):
    """The second request decodes in a graph, beside a first that has no adapter."""
    folder, adapters = folder_of(family), {"adapter_room": lambda: Adapters(2, 8)}
    if not IS_REAL:  # a GPU host need not have PEFT
        write_adapter(folder, tmp_path, target_modules=["q_proj", "v_proj"])
        adapters["adapter_paths"] = [str(tmp_path)]

    def replies(runner):
        requests = [
            request(key, PROMPT[:size], 3, logprobs=LogprobOptions())
            for key, size in (("a", 9), ("b", 66))
        ]
        requests[1].adapter_slot = 0
        return serve(runner, requests)

    expected = replies(load(folder, Device(), overlap=False, **adapters))
    assert_same(
        replies(load(folder, new_gpu(), kernels=True, max_running_requests=2, **adapters)), expected
    )


def test_overlap_survives_preemption_and_drafts(folder_of, load):
    folder = folder_of("qwen3")
    growing = [
        request(str(n), PROMPT[n : n + 9], 50, sampling, logprobs=LogprobOptions())
        for n, sampling in enumerate(SAMPLINGS)
    ]
    expected = serve(load(folder, Device(), overlap=False), growing)
    runner = load(folder, new_gpu())
    crowded = serve(runner, growing, pages=8)
    assert sum(reply.stats.retractions for reply in crowded.values())
    assert_same(crowded, expected)

    looping = [request("a", PROMPT[:6] * 4, 20, {"logit_bias": dict.fromkeys(PROMPT[:2], 30)})]
    drafted = serve(runner, looping, speculative_algorithm="NGRAM")
    assert drafted["a"].stats.accepted_tokens
    assert_same(drafted, serve(runner, looping))


def test_kernels_run_a_model_from_a_padded_buffer(tmp_path, load):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_model(tmp_path, CONFIGS["qwen3"] | shape)
    requests = [request(str(n), PROMPT[n : 2 * n + 2], 2) for n in range(3)]
    runner = load(tmp_path, new_gpu(), kernels=True, max_running_requests=3)
    assert runner.describe()["kernels"] == "Triton"
    assert_same(serve(runner, requests), serve(load(tmp_path, Device()), requests))


@each_kind_of_cache
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.03), ("bfloat16", 0.3)])
def test_16_bits_stay_close(folder_of, load, family, dtype, tolerance):
    scoring = [request("a", PROMPT, 3, logprobs=LogprobOptions(prompt_start=1))]
    runners = load(folder_of(family), Device()), load(folder_of(family), new_gpu(), dtype=dtype)
    exact, rounded = (
        torch.tensor([token.logprob for token in serve(runner, scoring)["a"].prompt_logprobs])
        for runner in runners
    )
    assert 0 < (exact - rounded).abs().mean() < tolerance / 3
    assert runners[1].describe()["weight_bytes"] < 0.6 * runners[0].describe()["weight_bytes"]


def test_graphs_follow_a_weight_update(folder_of, load, tmp_path):
    write_model(tmp_path, CONFIGS["qwen3"] | {"hidden_act": "gelu_pytorch_tanh"})
    runner = load(folder_of("qwen3"), new_gpu())
    before = serve(runner, mixed_requests())
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "config.json").write_text(json.dumps(CONFIGS["qwen3"]))
    with pytest.raises(ModelError):
        runner.update_weights(str(broken))
    assert_same(serve(runner, mixed_requests()), before)
    runner.update_weights(str(tmp_path))
    after = serve(runner, mixed_requests())
    assert after["0"].logprobs != before["0"].logprobs
    assert_same(after, serve(load(tmp_path, Device()), mixed_requests()))


class MeasuredGpu(StandInGpu):
    forward_rows = 40

    def __init__(self, spare):
        self.spare = spare

    def spare_bytes(self, work):
        work()
        return self.spare


@pytest.mark.skipif(IS_REAL, reason="it fakes the free memory")
@each_kind_of_cache
def test_caches_are_taken_only_if_the_largest_step_leaves_room(folder_of, load, family):
    with pytest.raises(ConfigError, match=r"leave 256.0 MiB of cpu: lower --mem-fraction-static"):
        load(folder_of(family), MeasuredGpu(256 << 20))
    runner = load(folder_of(family), MeasuredGpu(300 << 20), context_length=16)
    requests = [request("a", PROMPT[:9], 5)]
    assert_same(serve(runner, requests), serve(load(folder_of(family), Device()), requests))
