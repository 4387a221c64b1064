"""The planner over kinds of model, back ends and ranks."""

import dataclasses
import random
import re
from collections import Counter

import pytest

from tests.planner import shapes
from treadle import system
from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError
from treadle.models.model_config import load_model_config
from treadle.planner import footprint
from treadle.planner.plan import make_plan
from treadle.units import GIB, MIB

SHAPES = {
    "dense": shapes.QWEN_1_5B,
    "recurrent": shapes.RECURRENT,
    "windowed": shapes.WINDOWED,
    "only windows": shapes.ONLY_WINDOWS,
    "experts": shapes.EXPERTS,
}
LIMITS = ("max_running_requests", "max_tokens", "max_total_tokens", "context_length")
LIMITS += ("max_window_tokens", "max_state_slots")
TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32"}
CUDA = {"backend": "torch", "device": "cuda", "dtype": "bfloat16"}
TWO_NODES = {"nnodes": 2, "dist_init_addr": "127.0.0.1:5000"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: load_model_config(shapes.write_shape(tmp_path_factory.mktemp("shape"), shape))
        for name, shape in SHAPES.items()
    }


@pytest.fixture
def plan(models):
    def make(name, memory_gb=64, num_prompts=None, **flags):
        return make_plan(ServerArgs("m", **flags), models[name], int(memory_gb * GIB), num_prompts)

    return make


def test_each_kind_of_layer_is_charged_to_its_own_pool(plan):
    recurrent, windowed = plan("recurrent").memory, plan("windowed").memory
    assert (recurrent.kv_per_token, recurrent.window_pool) == (6 * 2 * 256 * 4, 0)
    assert recurrent.per_state == 18 * 4 * (16 * 128 * 128 + 3 * 3 * 16 * 128)
    assert (windowed.kv_per_token, windowed.window_per_token) == (4 * 1024, 22 * 1024)
    assert (plan("dense").max_window_tokens, plan("dense").max_state_slots) == (None, None)


def test_a_window_lets_the_same_memory_hold_more_tokens(plan):
    result = plan("windowed", kv_cache_gb=1)
    assert result.max_total_tokens > 2.5 * GIB / (26 * 1024)
    assert result.max_window_tokens == pytest.approx(result.max_total_tokens / 4, rel=0.05)
    assert plan("only windows", 4.2, context_length=131072).max_window_tokens < 131072 / 4


@pytest.mark.parametrize(
    ("flags", "slots", "requests"),
    [
        ({"max_total_tokens": 4096}, 48, 16),
        ({"max_total_tokens": 409_600}, 300, 100),
        ({"max_total_tokens": 4096, "max_running_requests": 40}, 120, 40),
        ({"max_total_tokens": 4096, "disable_radix_cache": True}, 16, 16),
        ({"max_total_tokens": 4096, "num_prompts": 1000}, 48, 16),
        ({"max_state_slots": 7}, 7, 2),
    ],
)
def test_state_slots_go_with_the_pool_and_the_requests(plan, flags, slots, requests):
    result = plan("recurrent", **flags)
    assert (result.max_state_slots, result.max_running_requests) == (slots, requests)


def test_states_leave_the_kv_pool_its_share_of_little_memory(plan):
    memory = plan("recurrent", 3, context_length=4096).memory
    spare = memory.available - memory.weights - memory.processes
    assert spare / 6 <= memory.kv_pool < memory.states <= spare / 3


def test_derived_slots_give_way_to_a_context_that_was_asked_for(plan):
    default, asked = plan("recurrent", 5.35), plan("recurrent", 5.35, context_length=262144)
    assert 100_000 < default.context_length < asked.context_length
    assert 2 <= asked.max_state_slots < default.max_state_slots


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("recurrent", {"max_state_slots": 8, "max_running_requests": 8}, "use 9 or more"),
        ("recurrent", {"max_state_slots": 10**4}, "lower --max-state-slots"),
        ("recurrent", {"max_running_requests": 10**4}, "lower --max-running-requests"),
        ("recurrent", {"max_window_tokens": 999}, "--max-window-tokens does nothing"),
        ("windowed", {"max_window_tokens": 512}, "--max-window-tokens 512 .*use 528 or more"),
        ("windowed", {"max_state_slots": 9}, "--max-state-slots does nothing"),
        ("experts", {"memory_gb": 40, **CUDA}, "no room .* more GPUs with --tp or --pp$"),
        ("dense", {"memory_gb": 8, "dp_size": 3}, "lower --dp"),
    ],
)
def test_refusals(plan, name, flags, message):
    with pytest.raises(ConfigError, match=message):
        plan(name, **flags)


def test_weights_of_experts_and_under_torch(plan):
    assert plan("experts").memory.weights == pytest.approx(2 * 30.53e9, rel=0.001)
    native, torch = plan("dense").memory, plan("dense", **TORCH).memory
    assert torch.weights == 4 * 1_543_714_304  # the published count
    assert torch.kv_per_token == 2 * native.kv_per_token
    assert torch.processes > native.processes + 200 * MIB


def test_a_gpu_holds_one_shard_and_gives_the_pools_all_that_is_left(plan):
    memory = plan("experts", 40, tp_size=2, dp_size=4, **CUDA).memory
    assert memory.weights == pytest.approx(30.53e9, rel=0.001)
    assert (memory.processes, memory.kv_per_token) == (0, 48 * 2 * 128 * 4)
    assert memory.weights + memory.kv_pool == pytest.approx(40 * GIB, abs=MIB)


def test_a_model_too_large_for_one_machine_fits_on_two(plan):
    with pytest.raises(ConfigError, match="no room"):
        plan("experts", 40, pp_size=2)
    memory = plan("experts", 40, pp_size=2, **TWO_NODES).memory
    assert memory.weights == pytest.approx(30.53e9, rel=0.001)
    assert memory.kv_per_token == 24 * 4 * 128 * 4


@pytest.mark.parametrize(
    ("flags", "threads"),
    [
        ({}, 12),
        ({"tp_size": 2, "dp_size": 2}, 3),
        ({"pp_size": 4, **TWO_NODES}, 6),
        ({"pp_size": 13}, 1),
        ({"tp_size": 2, "threads": 5}, 5),
    ],
)
def test_local_ranks_share_the_threads(plan, monkeypatch, flags, threads):
    monkeypatch.setattr(system, "default_threads", lambda: 12)
    assert plan("dense", **flags).apply(ServerArgs("m", **flags)).threads == threads


def any_flags(rng):
    def count():
        return rng.choice([rng.randint(1, 40), rng.randint(-1, 9000), rng.randint(1, 300_000)])

    choices = {name: rng.choice([count()] * 9 + [2**31, 10**30]) for name in LIMITS}
    for name in ("tp_size", "pp_size", "dp_size", "tokenizer_worker_num"):
        choices[name] = rng.choice([2, 2, 2, 2, 3, 4, 4, 0, 64, 10**30])
    choices["kv_cache_gb"] = rng.choice([rng.uniform(0, 30), rng.random(), 1e-9, 1e200])
    choices["chunked_prefill_size"] = count()
    choices |= {"disable_radix_cache": True, "speculative_algorithm": "NGRAM"}
    flags = {name: value for name, value in choices.items() if rng.random() < 0.15}
    flags |= rng.choice([{}, {}, {"quantization": "int8"}, {"quantization": "int4"}, TORCH, CUDA])
    return flags | rng.choice([{}] * 9 + [TWO_NODES, TWO_NODES | {"pp_size": 2}])


def check_plan(args, model, memory, result):
    assert all(getattr(args, name) in (None, getattr(result, name)) for name in LIMITS)
    assert 1 <= result.max_running_requests <= result.max_tokens
    assert result.max_running_requests % args.tp_size == 0
    assert 2 <= result.context_length <= min(model.max_context_length, result.max_total_tokens)
    if not args.context_length and result.context_length < model.max_context_length:
        assert any("context_length" in notice for notice in result.notices)
    window, kinds = max(c.window for c in model.layer_caches), {c.kind for c in model.layer_caches}
    assert (result.max_window_tokens or 0) >= min(window and window + 15, result.context_length)
    if "recurrent" in kinds:
        assert result.max_state_slots >= result.max_running_requests + (
            not args.disable_radix_cache
        )

    # Each machine or GPU holds its ranks, counted one by one.
    pools = result.max_total_tokens, result.max_window_tokens or 0, result.max_state_slots or 0
    shards, used, caches = footprint.shards_of(args), Counter(), Counter()
    for rank, costs in enumerate(footprint.footprints(args, model)):
        place = rank if args.device == "cuda" else rank * args.nnodes // len(shards)
        if "full" not in {cache.kind for cache in shards[rank].caches(model)}:
            costs = dataclasses.replace(costs, per_token=0)
        caches[place] += costs.cache_bytes(*pools)
        used[place] += costs.weights + costs.cache_bytes(*pools)
    replicas = 1 if args.device == "cuda" else args.dp_size
    assert max(used.values()) * replicas + result.memory.processes <= memory
    assert max(caches.values()) <= (args.kv_cache_gb or memory) * GIB

    # What the planner derived, it also accepts from the user.
    limits = {name: getattr(result, name) for name in LIMITS}
    again = make_plan(dataclasses.replace(args, **limits), model, memory)
    assert (again.memory, again.notices) == (result.memory, ())


def test_any_flags_give_a_sound_plan_or_a_clear_error(models):
    outcomes = Counter()
    for seed in range(700):
        rng = random.Random(seed)
        name, flags = rng.choice(list(models)), any_flags(rng)
        longest = rng.choice([7, 2048, 131072])
        model = dataclasses.replace(models[name], max_context_length=longest)
        memory = int(rng.choice([rng.uniform(0, 8), rng.uniform(0, 200)]) * GIB)
        prompts = rng.choice([None, None, rng.randint(-1, 40), 10**6])
        print("seed", seed)
        try:
            args = ServerArgs("m", **flags)
            result = make_plan(args, model, memory, prompts)
        except ConfigError as error:
            assert "\n" not in str(error) and re.search("--[a-z]|add memory", str(error))
            outcomes[name, "refused"] += 1
        else:
            check_plan(args, model, memory, result)
            outcomes[name, "planned"] += 1
    assert len(outcomes) == 2 * len(models) and min(outcomes.values()) > 10
