"""The prompt cache on disk, with the real kernels and real files."""

import os
import random
import resource
import shutil
import signal
import stat

import psutil
import pytest

from tests.adapters import write_adapter
from tests.models.test_adapters import holding
from tests.scheduler.rig import Recording, request
from tests.scheduler.test_hybrid import ask, text, write_family
from tests.servers import generate_body, serve
from treadle.messages import FlushCache, LogprobOptions, UpdateWeights
from treadle.runner.disk.folder import Folder
from treadle.runner.model_runner import ModelRunner

PAGES, PROMPT = 64, text(600)
POOLS = {"gemma4": {"max_window_tokens": 16 * 40}, "qwen3_5": {"max_state_slots": 8}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: write_family(root / name, name, "bfloat16") for name in ("llama", *POOLS)}


@pytest.fixture
def start(models, make_rig, tmp_path):
    def start(name="llama", most_bytes=2**30, flags=(), **options):
        options.setdefault("model_path", models[name])
        pools = {"num_pages": PAGES, "num_window_pages": 40, "num_state_slots": 8}
        folder = Folder(tmp_path / "cache", most_bytes)
        runner = ModelRunner(threads=2, prompt_folder=folder, **pools, **options)
        return make_rig(PAGES, Recording(runner), **POOLS.get(name, {}), **dict(flags))

    return start


def run(rig, prompt=PROMPT, **fields):
    """How many tokens were cached, and the output."""
    key = str(len(rig.submitted))
    rig.run(ask(key, prompt, 20, **fields))
    rig.runner.prompt_store.folder.wait()
    return rig[key].cached_tokens, (rig[key].token_ids, rig[key].logprobs)


def files(tmp_path):
    return sorted((tmp_path / "cache").iterdir(), key=lambda file: file.stat().st_mtime_ns)


@pytest.mark.parametrize("name", ["llama", *POOLS])
def test_a_prefix_survives_eviction_and_a_restart_with_the_same_bits(start, name, tmp_path):
    rig = start(name)
    cached, cold = run(rig)
    run(rig, text(1000))
    for again in (rig, start(name)):
        restored, warm = run(again)
        assert cached == 0 and restored >= 576 and warm == cold
    next_turn = [*PROMPT, *cold[0], *text(30)]
    restored, warm = run(start(name), next_turn)
    assert restored >= 576 and warm == run(start(name), next_turn, cache_salt="cold")[1]
    modes = {stat.S_IMODE(it.stat().st_mode) for it in (tmp_path / "cache", *files(tmp_path))}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("name", ["llama", *POOLS])
def test_damage_is_a_miss(start, name, tmp_path):
    (_, cold), draw = run(start(name)), random.Random(0)
    for damage in (
        lambda data: data[:-40],
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
        lambda data: data + b"\0",
        lambda data: draw.choice(files(tmp_path)).read_bytes(),
    ):
        for file in draw.sample(files(tmp_path), len(files(tmp_path)) // 2):
            file.write_bytes(damage(file.read_bytes()))
        cached, found = run(start(name))
        assert cached < 576 and found == cold
        run(start(name))  # which writes what the first did not get to read
    shutil.rmtree(tmp_path / "cache")
    assert run(start(name)) == (0, cold)


def test_whatever_changes_a_bit_is_in_the_key(start, models, tmp_path):
    copy = shutil.copytree(models["llama"], tmp_path / "copy")
    run(rig := start(model_path=str(copy)))
    assert run(rig, cache_salt="other")[0] == 0
    for options in ({"quantization": "int8"}, {"kv_cache_dtype": "int8"}):
        assert run(start(model_path=str(copy), **options))[0] == 0
    write_family(copy, "llama", "float16")
    assert run(start(model_path=str(copy)))[0] == 0
    assert rig.call(UpdateWeights(model_path=models["llama"])).success and run(rig)[0] == 0
    assert run(start())[0] == 576

    adapter = tmp_path / "adapter"
    options = holding(adapter) | {"flags": {"lora_paths": [f"a={adapter}"], "max_loaded_loras": 3}}
    for seed in (0, 1):
        write_adapter(copy, adapter, seed)
        assert [run(start(**options), lora_path="a")[0] for _ in "12"] == [0, 576]


def test_a_flush_deletes_the_models_own_files(start, tmp_path):
    run(start("gemma4"))
    others = files(tmp_path)
    run(rig := start())
    assert rig.call(FlushCache()).success and files(tmp_path) == others and run(rig)[0] == 0


def test_the_limit_evicts_ends_first_and_only_its_own_files(start, tmp_path):
    run(start())
    size = files(tmp_path)[0].stat().st_size
    kept, stale = tmp_path / "cache/notes.txt", tmp_path / f"cache/v0-{'a' * 64}.full"
    part = tmp_path / f"cache/v1-{'a' * 64}.full.0.part"
    for file in (kept, stale, part):
        file.write_text("")
    os.utime(part, (0, 0))
    run(start(most_bytes=12 * size), text(400))
    assert kept.exists() and not stale.exists() and not part.exists()
    assert sum(file.stat().st_size for file in files(tmp_path)) <= 12 * size
    assert 5 * 64 <= run(start())[0] <= 6 * 64


def test_a_full_disk_costs_only_the_files(start, tmp_path, caplog):
    rig, limits = start(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        _, found = run(rig)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not files(tmp_path) and caplog.text.count("Prompts cannot be kept") == 1
    assert run(start()) == (0, found)


def test_a_prompt_that_is_scored_is_computed(start):
    run(start())
    rig = start()
    rig.run(request("a", PROMPT, 1, logprobs=LogprobOptions(prompt_start=200)))
    assert rig["a"].cached_tokens == 192 and len(rig["a"].prompt_logprobs) == 400


def test_two_servers_share_a_folder_and_one_is_killed(tiny_model, tmp_path):
    flags = ("--prompt-cache-dir", tmp_path, "--threads", 1)
    body = generate_body(8, text="One fish, two fish. " * 500, return_logprob=True)
    with serve(tiny_model, *flags) as first, serve(tiny_model, *flags) as second:
        cold = first.post("/generate", body).json()["meta_info"]
        first.post("/generate", generate_body(1, text="Red fish, blue fish. " * 500))
        parent = psutil.Process(first.process.pid)
        for process in (*parent.children(recursive=True), parent):
            process.send_signal(signal.SIGKILL)
        warm = second.post("/generate", body).json()["meta_info"]
    assert warm["cached_tokens"] > cold["prompt_tokens"] - 64 > cold["cached_tokens"]
    assert warm["output_token_logprobs"] == cold["output_token_logprobs"]
