"""Servers under real cgroup limits. Each group is made inside this process's own, and removed."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.server.native.helpers import generate, greedy
from tests.servers import Server, serve, wait_until
from tests.tiny_model import write_tiny_model

MIB = 2**20
IN_GROUP = """
import os, pathlib, runpy
pathlib.Path(os.environ["GROUP"], "cgroup.procs").write_text(str(os.getpid()))
runpy.run_module("treadle.launch_server", run_name="__main__")
"""


@contextmanager
def limited(controller, version_1, version_2):
    """Yield the options of a `Server` that runs under this file's value in either version."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: path for _, names, path in lines for name in names.split(",")}
    is_v1 = controller in own
    parent = (
        f"/sys/fs/cgroup/{controller}{own[controller]}" if is_v1 else f"/sys/fs/cgroup{own['']}"
    )
    group = Path(parent, f"treadle-test-{os.getpid()}")
    name, value = version_1 if is_v1 else version_2

    def is_removed():
        with suppress(OSError):  # its last processes may still be leaving
            group.rmdir()
        return not group.exists()

    try:
        try:
            group.mkdir()
            (group / name).write_text(str(value))
        except OSError as error:
            pytest.skip(f"no {controller} cgroup can be made here: {error}")
        yield {"program": ("-c", IN_GROUP), "env": {"GROUP": str(group)}}
    finally:
        wait_until(is_removed)


def memory_limit(size):
    return limited("memory", ("memory.limit_in_bytes", size), ("memory.max", size))


def nothing_was_killed(options):
    files = (Path(options["env"]["GROUP"], f"memory.{name}") for name in ("oom_control", "events"))
    return "oom_kill 0" in next(filter(Path.exists, files)).read_text().splitlines()


@pytest.fixture(scope="module")
def hungry_model(tmp_path_factory):
    """Each token takes 32 KiB of KV, and its whole context 8 GiB."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    return write_tiny_model(tmp_path_factory.mktemp("m"), **heads, max_position_embeddings=2**18)


def test_a_full_cache_stays_within_the_memory_limit(hungry_model):
    limit, prompts = 640 * MIB, [[first, *range(1000, 1127)] for first in range(200)]
    with memory_limit(limit) as options, serve(hungry_model, **options) as server:
        pool = server.get("/server_info").json()["max_total_tokens"] * 32 * 1024
        assert 128 * MIB < pool < limit < len(prompts) * 128 * 32 * 1024
        assert f"context_length is {pool // 32 // 1024}, not the model's" in server.log()
        assert len(generate(server, greedy(1), input_ids=prompts)) == len(prompts)
        generate(server, greedy(regex="[a-c]{3}"), text="a")  # its processes must fit too
        assert server.children()["scheduler"].memory_info().rss > pool
        assert server.get("/health_generate").status_code == 200


def test_grammars_that_would_fill_the_container_are_refused(tiny_model):
    def ask(letter):
        params = greedy(regex="((" + letter + "{1000}){1000}){1000}")  # about 180 MiB to compile
        return server.request_afresh("POST", "/generate", {"text": "a", "sampling_params": params})

    with memory_limit(512 * MIB) as options, serve(tiny_model, **options) as server:
        with ThreadPoolExecutor(8) as threads:
            for reply in threads.map(ask, "abcdefgh"):
                assert reply.status_code == 400
                assert "regex is too large" in reply.text
        assert len(generate(server, greedy(regex="[a-c]{3}"), text="a")["text"]) == 3
        assert nothing_was_killed(options)


def test_bodies_that_would_fill_the_container_are_refused(tiny_model):
    body = {"text": "word " * 3_000_000}
    with memory_limit(512 * MIB) as options, serve(tiny_model, **options) as server:

        def ask(_):
            return server.post("/generate", body)

        with ThreadPoolExecutor(32) as threads:
            replies = list(threads.map(ask, range(32)))
        assert {reply.status_code for reply in replies} == {400, 503}
        assert any("too many large requests" in reply.text for reply in replies)
        assert "text is too long" in ask(0).text  # the budget is free again
        assert nothing_was_killed(options)


def test_a_pool_beyond_the_memory_limit_is_refused(hungry_model):
    with (
        memory_limit(640 * MIB) as options,
        Server(hungry_model, "--kv-cache-gb", 1, **options) as server,
    ):
        assert server.wait_for_exit() == 2
        [line] = server.log().splitlines()
    assert "--kv-cache-gb 1 does not fit in memory" in line


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one thread is all there can be")
def test_threads_follow_the_cpu_quota(tiny_model):
    quota = limited("cpu", ("cpu.cfs_quota_us", 150_000), ("cpu.max", "150000 100000"))
    with quota as options, serve(tiny_model, **options) as server:
        assert server.get("/server_info").json()["threads"] == 1
        assert generate(server, greedy(4, ignore_eos=True), text="a")["output_ids"]
