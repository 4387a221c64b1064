"""The grammar process under a real server: when it starts, stands still and dies."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.server.native.helpers import generate, greedy, paused, wait_for_requests
from tests.servers import is_gone, serve, wait_until


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--threads", 1) as server:
        assert not server.children()["scheduler"].children()
        yield server
        [process] = server.children()["scheduler"].children()
        server.process.kill()
        wait_until(lambda: is_gone(process))
        assert "Traceback" not in server.log()


def grammar_process(server):
    assert re.fullmatch("[a-c]{3}", generate(server, greedy(regex="[a-c]{3}"), text="a")["text"])
    [process] = server.children()["scheduler"].children()
    return process


def test_the_scheduler_never_loads_llguidance(server):
    pids = grammar_process(server).pid, server.children()["scheduler"].pid
    assert ["llguidance" in Path(f"/proc/{pid}/maps").read_text() for pid in pids] == [True, False]


def test_it_cannot_take_the_memory_that_the_server_needs(server):
    process = grammar_process(server)
    assert Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"
    limit, _ = process.rlimit(psutil.RLIMIT_DATA)
    assert 0 < limit - process.memory_info().data < 0.51 * psutil.virtual_memory().total


def test_others_are_served_for_as_long_as_a_grammar_takes(server):
    # It is larger than the socket's buffer, so sending it must not block either.
    schema = {"enum": ["yes"], "description": "long " * 150_000}
    process = grammar_process(server)
    with ThreadPoolExecutor(1) as thread:
        process.suspend()
        try:
            waiting = thread.submit(generate, server, greedy(json_schema=schema), text="a")
            wait_for_requests(server, 1)
            assert len(generate(server, greedy(20, ignore_eos=True), text="a")["output_ids"]) == 20
            assert not waiting.done()
        finally:
            process.resume()
    assert waiting.result()["text"] == '"yes"'


def test_a_request_goes_on_beside_one_whose_masks_never_come(server):
    process, params = grammar_process(server), greedy(200, regex="[a-c]{900}")
    alone = generate(server, params, text="a")["output_ids"]
    with ThreadPoolExecutor(1) as thread:
        with paused(server):
            waiting = thread.submit(generate, server, params, text="a")
            wait_for_requests(server, 1)
            process.suspend()
        try:
            assert len(generate(server, greedy(20, ignore_eos=True), text="a")["output_ids"]) == 20
            assert not waiting.done()
        finally:
            process.resume()
    assert waiting.result()["output_ids"] == alone


def test_its_death_fails_no_request(server):
    process, params = grammar_process(server), greedy(regex="[a-c]{3}")
    alone = generate(server, params, text="a")["text"]
    with ThreadPoolExecutor() as threads, paused(server):
        constrained = threads.submit(generate, server, params, text="a")
        plain = threads.submit(generate, server, greedy(20, ignore_eos=True), text="a")
        wait_for_requests(server, 2)
        process.kill()
    assert constrained.result()["text"] == alone
    assert len(plain.result()["output_ids"]) == 20
    assert "The grammar process ended with status -9" in server.log()

    idle = grammar_process(server)
    idle.kill()
    wait_until(lambda: is_gone(idle) and idle.num_threads() == 1)  # they close the socket
    assert grammar_process(server).pid not in (process.pid, idle.pid)
