"""Each layout on the real model. The tests of a layout share a server, which the last one kills."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest

from tests.parallel.helpers import (
    assert_all_stop,
    continued,
    listening_hosts,
    logprobs,
    processes_of,
    scored,
)
from tests.servers import REAL_MODEL, serve

TEXT = (
    "A treadle is a lever that is worked with the foot. It drives a loom, a lathe or a sewing "
    "machine, and leaves both hands free for the work. Before electric motors became cheap, most"
)
VICTIMS = {
    "--tp 2": "scheduler TP1",
    "--tp 3": "scheduler TP0",
    "--pp 2": "scheduler PP0",
    "--dp 2": "scheduler DP1",
    "--tp 2 --pp 2": "scheduler PP0 TP1",
}


@pytest.fixture(scope="module")
def reference():
    """Gives transformers' logprob for each token but the first."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)

    @cache
    def score(*token_ids):
        ids = torch.tensor(token_ids)
        with torch.no_grad():
            rows = model(ids[None]).logits[0, :-1].log_softmax(-1)
        return rows.gather(1, ids[1:, None]).flatten().tolist()

    return score


@pytest.fixture(scope="module", params=VICTIMS)
def server(request):
    with serve(REAL_MODEL, *request.param.split(), "--chunked-prefill-size", 32) as server:
        server.layout = request.param
        server.prompt = server.post("/tokenize", {"prompt": TEXT}).json()["tokens"]
        yield server


def test_logprobs_are_those_of_transformers(server, reference):
    meta = scored(server, server.prompt, max_new_tokens=8)
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert len(entries) == len(server.prompt) + 8
    expected = reference(*(entry[1] for entry in entries))
    assert logprobs(entries) == pytest.approx(expected, abs=0.02)


def test_a_batch_and_the_cache_change_no_bit(server):
    prompts = [server.prompt[start:] for start in (1, 7, 20)]
    alone = [continued(server, prompt)[0] for prompt in prompts]
    assert server.post("/flush_cache").status_code == 200
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert [r[0] for r in pool.map(lambda p: continued(server, p), prompts)] == alone
    assert continued(server, prompts[0]) == (alone[0], 32)


def test_nothing_listens_beyond_loopback(server):
    assert listening_hosts(server) == {"127.0.0.1"}


def test_each_rank_loads_only_its_part(server):
    parts = {"--dp 2": 1, "--tp 3": 3, "--tp 2 --pp 2": 4}.get(server.layout, 2)
    whole = 2 * 134_515_008
    assert 0.95 < server.get("/server_info").json()["weight_bytes"] / (whole / parts) < 1.3


def test_idle_ranks_use_under_one_percent_of_a_core(server):
    processes, seconds = processes_of(server), 2
    time.sleep(0.2)
    before = _cpu_seconds(processes)
    time.sleep(seconds)
    assert _cpu_seconds(processes) - before < 0.01 * seconds


def test_a_killed_rank_ends_the_requests_and_the_server(server):
    victim = VICTIMS[server.layout]
    assert_all_stop([server], server.children()[victim].kill, f"the {victim} was killed")


def _cpu_seconds(processes):
    """From the scheduler's own nanoseconds, as clock ticks are too coarse."""
    files = [file for p in processes for file in Path(f"/proc/{p.pid}/task").glob("*/schedstat")]
    assert files
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9
