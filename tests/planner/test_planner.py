import dataclasses
import re

import pytest

from tests.planner.shapes import write_shape
from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError
from treadle.models.model_config import load_model_config
from treadle.planner.plan import make_plan
from treadle.units import GIB


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return load_model_config(write_shape(tmp_path_factory.mktemp("qwen")))


@pytest.fixture
def plan(qwen):
    def make(memory_gb=64, num_prompts=None, **flags):
        return make_plan(ServerArgs("m", **flags), qwen, int(memory_gb * GIB), num_prompts)

    return make


@pytest.mark.parametrize(
    ("requests", "prompts", "budget", "tp", "expected", "noticed"),
    [
        (4, 10, 16384, 2, 4, False),
        (None, 3, 16384, 2, 4, True),
        (None, 4, 16384, 2, 4, False),
        (None, 16385, 16384, 1, 16384, True),
        (None, 10, 3, 2, 2, True),
        (None, 5, 5, 2, 4, True),
        (None, None, 16384, 1, 2925, False),
        (None, None, 16384, 2, 2924, False),
        (None, None, 8192, 1, 2925, False),  # a budget bounds the size, and never raises it
        (None, None, 128, 1, 128, True),
        (None, None, 129, 2, 128, True),
    ],
)
def test_decision_table(plan, requests, prompts, budget, tp, expected, noticed):
    flags = {"max_running_requests": requests, "max_tokens": budget, "tp_size": tp}
    result = plan(num_prompts=prompts, kv_cache_gb=20, **flags)
    assert result.max_running_requests == expected
    assert bool(result.notices) == noticed


def test_a_huge_pool_is_bounded_by_the_default_budget(plan):
    assert plan(memory_gb=200, kv_cache_gb=113).max_running_requests == 16384


def test_a_tiny_pool_still_runs_one_request_per_rank(plan):
    assert plan(max_total_tokens=100, tp_size=2).max_running_requests == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_running_requests": 3, "tp_size": 2}, "--max-batch-size.* 3 .*--tp 2: use 4"),
        ({"max_running_requests": 4, "max_tokens": 3}, "--max-batch-size.* 4 .*--max-tokens 3"),
        ({"max_running_requests": 16385}, "16385 exceeds --max-tokens 16384"),
        ({"max_tokens": 1, "tp_size": 2}, "--max-tokens 1 .*--tp 2: raise --max-tokens to 2"),
        ({"num_prompts": 0}, "--num-prompts"),
        ({"context_length": 131073}, "use 131072 or less"),
        ({"context_length": 1}, "--context-length 1 "),
        ({"context_length": 101, "max_total_tokens": 100}, "--max-total-tokens.*use 100 or less"),
        ({"kv_cache_gb": 1e-9}, "--kv-cache-gb 1e-09 cannot hold one page"),
        ({"kv_cache_gb": 1, "max_total_tokens": 10**5}, "cannot hold --max-total-tokens 100000"),
        ({"tp_size": 13}, "--tp 13 .* 12 attention heads"),
        ({"pp_size": 29}, "--pp 29 .* 28 layers"),
        ({"memory_gb": 3}, "no room for KV in 3.00 GiB.*--quantization"),
    ],
)
def test_refusals_name_the_flags_and_a_fix(plan, flags, message):
    with pytest.raises(ConfigError, match=message):
        plan(**flags)


def test_the_default_context_is_fitted_to_little_memory(plan):
    result = plan(memory_gb=4)
    assert 20_000 < result.context_length == result.max_total_tokens < 131072
    assert f"context_length is {result.context_length}, not the model's 131072" in result.notices[0]


def test_the_pool_grows_past_half_of_the_memory_to_hold_the_models_context(plan):
    result = plan(memory_gb=8)
    assert (result.context_length, result.max_total_tokens, result.notices) == (131072, 131072, ())


@pytest.mark.parametrize(
    ("field", "too_much"),
    [("context_length", 10**5), ("max_total_tokens", 10**5), ("kv_cache_gb", 2)],
)
def test_the_value_that_a_refusal_offers_fits(plan, field, too_much):
    with pytest.raises(ConfigError) as refusal:
        plan(memory_gb=4, **{field: too_much})
    offered = re.search(r"use ([\d.]+) or less", str(refusal.value))[1]
    result = plan(memory_gb=4, **{field: float(offered) if "." in offered else int(offered)})
    assert result.memory.kv_pool > 0.6 * GIB


def test_memory_of_the_published_checkpoint(plan):
    assert plan().memory.kv_per_token * 256 == 7_340_032
    assert plan().memory.weights == pytest.approx(2 * 1_543_714_304, rel=0.001)
    assert plan(quantization="int4").memory.weights < 0.7 * plan(quantization="int8").memory.weights


def test_replicas_and_copied_kv_heads_are_counted(plan):
    one = plan(kv_cache_gb=1).memory
    two = plan(kv_cache_gb=1, dp_size=2).memory
    assert (two.weights, two.kv_pool) == (2 * one.weights, 2 * one.kv_pool)
    assert plan(tp_size=2).memory.kv_per_token == one.kv_per_token
    assert plan(tp_size=4).memory.kv_per_token == 2 * one.kv_per_token


def test_apply_fills_a_copy_and_keeps_a_subclass(qwen):
    @dataclasses.dataclass
    class Mine(ServerArgs):
        share: int = 1

    args = Mine("m", share=3, max_total_tokens=1000)
    resolved = make_plan(args, qwen, 64 * GIB).apply(args)
    assert (type(resolved), resolved.share, resolved.served_model_name) == (Mine, 3, "m")
    assert (resolved.context_length, resolved.num_pages) == (1000, 63)
    assert resolved.threads >= 1
    assert args.context_length is None


def test_a_field_set_after_construction_is_checked(qwen):
    args = ServerArgs("m")
    args.max_tokens = 0
    with pytest.raises(ConfigError, match="--max-tokens must be above 0"):
        make_plan(args, qwen, 64 * GIB)
