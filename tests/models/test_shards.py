"""Each architecture under TP and PP. The ranks are threads here, and real processes elsewhere."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from tests.models.families import CONFIGS, PROMPT, VOCABULARY
from tests.models.scoring import load, score
from treadle.backends.layer_cache import LayerCache
from treadle.errors import ConfigError
from treadle.models.config import LayerShape
from treadle.models.model_config import load_model_config
from treadle.models.shard import Shard

WAIT = 60


class Stage:
    def __init__(self, ranks):
        self.barrier = threading.Barrier(ranks, timeout=WAIT)
        self.offers = [None] * ranks
        self.inboxes = [queue.Queue() for _ in range(ranks)]


class ThreadCollectives:
    def __init__(self, stages, shard):
        self._stages, self._rank = stages[shard.pp_rank :], shard.tp_rank

    def _exchange(self, x):
        stage = self._stages[0]
        stage.offers[self._rank] = x.clone()
        stage.barrier.wait()
        offers = list(stage.offers)
        stage.barrier.wait()
        return offers

    def all_reduce(self, x):
        x.copy_(sum(self._exchange(x)))

    def gather(self, x, widths):
        offers = self._exchange(x)
        assert [offer.shape[1] for offer in offers] == list(widths)
        return torch.cat(offers, dim=1)

    def send(self, x):
        self._stages[1].inboxes[self._rank].put(x.clone())

    def receive(self, rows, width):
        return self._stages[0].inboxes[self._rank].get(timeout=WAIT)


def run_ranks(
    folder, tp_size, pp_size, prompt=PROMPT, wanted=range(VOCABULARY), slot=-1, **options
):
    """The logprobs, and the bytes of weights on each rank."""
    work = partial(score, token_ids=prompt, wanted_ids=wanted, slots=[slot])
    return on_ranks(folder, tp_size, pp_size, work, **options)


def on_ranks(folder, tp_size, pp_size, work, **options):
    stages = [Stage(tp_size) for _ in range(pp_size)]
    shards = [Shard(t, tp_size, p, pp_size) for p in range(pp_size) for t in range(tp_size)]
    runners = [
        load(folder, shard=s, collectives=ThreadCollectives(stages, s), **options) for s in shards
    ]
    with ThreadPoolExecutor(len(runners)) as pool:
        results = list(pool.map(work, runners))
    return results[-tp_size], [runner.describe()["weight_bytes"] for runner in runners]


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    ("backend", "tp_size", "pp_size", "tolerance"),
    [("cpu", 2, 2, 0.02), ("cpu", 3, 1, 0.02), ("torch", 3, 2, 2e-4)],
)
def test_ranks_match_transformers(tiny_family, family, backend, tp_size, pp_size, tolerance):
    folder, expected = tiny_family(family)
    found, sizes = run_ranks(folder, tp_size, pp_size, backend=backend)
    assert np.abs(found - expected).max() < tolerance
    assert max(sizes) < 0.65 * load(folder, backend=backend).describe()["weight_bytes"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe", "gpt2"])
def test_stages_change_no_bit_of_a_quantized_model(tiny_family, family):
    folder, _ = tiny_family(family)
    whole = score(load(folder, quantization="int4"), PROMPT, range(VOCABULARY))
    assert np.array_equal(run_ranks(folder, 1, 3, quantization="int4")[0], whole)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_moe", "phi3", "gpt2"])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_reading_a_few_rows_at_a_time_changes_no_bit(tiny_family, monkeypatch, family, load_format):
    folder, _ = tiny_family(family)
    whole, _ = run_ranks(folder, 2, 2, load_format=load_format)
    monkeypatch.setattr("treadle.checkpoint.tensors._SLICE_BYTES", 1000)
    assert np.array_equal(run_ranks(folder, 2, 2, load_format=load_format)[0], whole)


def test_random_weights_are_the_same_under_any_layout(tiny_family):
    folder, _ = tiny_family("qwen3_5_moe")
    whole = score(load(folder, load_format="dummy"), PROMPT, range(VOCABULARY))
    assert np.abs(run_ranks(folder, 2, 2, load_format="dummy")[0] - whole).max() < 0.002


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 1), (12, 2), (5, 5), (28, 4)])
def test_every_head_is_on_one_rank_with_its_kv_head(heads, kv_heads):
    layer = LayerShape(LayerCache("full", kv_heads, 8), heads, 0)
    for ranks in range(1, heads + 1):
        shares = [Shard(rank, ranks).heads(layer) for rank in range(ranks)]
        assert [head for own, _ in shares for head in own] == list(range(heads))
        for own, own_kv in shares:
            assert own and len(own) % len(own_kv) == 0
            assert {head * kv_heads // heads for head in own} == set(own_kv)


@pytest.mark.parametrize("size", [8, 38, 100, 203, 704, 768, 1536, 8960, 50257, 151936])
def test_widths_are_shared_out_whole_and_evenly(size):
    for ranks in range(1, 9):
        shares = [Shard(rank, ranks).split(size) for rank in range(ranks)]
        assert [column for share in shares for column in share] == list(range(size))
        assert all(shares) and max(map(len, shares)) <= 1.125 * size / ranks + 32
        if size >= 32 * ranks:
            assert all(share.start % 32 == 0 for share in shares)


def config_of(folder, family):
    (folder / "config.json").write_text(json.dumps(CONFIGS[family]))
    return load_model_config(folder)


def test_layers_that_share_a_cache_stay_in_one_stage(tmp_path):
    config = config_of(tmp_path, "gemma4")
    assert [Shard(0, 1, n, 2).layers(config) for n in range(2)] == [range(2), range(2, 6)]
    assert [cache.source for cache in Shard(0, 1, 1, 2).caches(config)] == [-1, -1, 0, 1]


@pytest.mark.parametrize(
    ("family", "shard", "words"),
    [
        ("llama", Shard(tp_size=7), "--tp-size can be at most 6"),
        ("llama", Shard(pp_size=4), "--pp-size can be at most 3"),
        ("gemma4", Shard(pp_size=4), "--pp-size can be at most 3"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tmp_path, family, shard, words):
    with pytest.raises(ConfigError, match=words):
        shard.check(config_of(tmp_path, family))
