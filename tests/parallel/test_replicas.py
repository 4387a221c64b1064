"""Two replicas behind two tokenizer workers."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.parallel.helpers import ENDLESS, PLUGGED, assert_all_stop, continued
from tests.servers import OpenStream, generate_body, serve, wait_until
from tests.tiny_model import write_tiny_model

QUEUE_LIMIT = 3


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--dp", 2, "--tokenizer-worker-num", 2, "--enable-metrics", "--health-timeout", 2)
    flags += ("--max-running-requests", 2, "--max-queued-requests", QUEUE_LIMIT)
    with serve(tiny_model, *flags, "--max-total-tokens", 16384, program=PLUGGED) as server:
        yield server


def open_requests(server):
    return [entry["num_reqs"] for entry in server.get("/get_load").json()]


def abort_all(server, streams):
    server.post("/abort_request", {"abort_all": True})
    assert {s.last_event()["meta_info"]["finish_reason"]["type"] for s in streams} == {"abort"}
    assert open_requests(server) == [0, 0]


def conversation_hits(server):
    """Three conversations take four turns each. Return the share of cached prompt tokens."""
    turns = [list(range(1000 * c, 1000 * c + 64 * n)) for n in (1, 2, 3, 4) for c in (1, 2, 3)]
    return sum(continued(server, prompt, 1)[1] for prompt in turns) / sum(map(len, turns))


def test_conversations_return_to_their_replica(server, tiny_model):
    assert conversation_hits(server) == 6 / 10  # all that was seen before
    states = server.get("/server_info").json()["internal_states"]
    assert len(states) == 2 and all(state["cache_hit_rate"] > 0.5 for state in states)
    with serve(tiny_model, "--dp", 2, "--load-balance-method", "round_robin") as in_turn:
        assert conversation_hits(in_turn) == 3 / 10


def test_load_metrics_and_the_queue_limit_cover_all_replicas(server):
    streams = [OpenStream(server, ENDLESS) for _ in range(4 + QUEUE_LIMIT)]
    assert sorted(open_requests(server)) == [3, 4]
    refused = server.request_afresh("POST", "/generate", generate_body())
    assert refused.status_code == 503 and "--max-queued-requests 3" in refused.text
    metrics = server.get("/metrics").text
    for name, value in (("num_running_reqs", 4), ("num_queue_reqs", 3)):
        assert re.findall(rf"^treadle:{name}{{.*}} (.*)", metrics, re.M) == [f"{value}.0"]
    abort_all(server, streams)


def test_a_pause_holds_everywhere_and_a_burst_gets_the_limit(server):
    def ask(_):
        return server.request_afresh("POST", "/generate", generate_body()).status_code

    server.post("/pause_generation", {})
    with ThreadPoolExecutor(12) as pool:
        asked = [pool.submit(ask, number) for number in range(12)]
        wait_until(lambda: sum(future.done() for future in asked) == 12 - QUEUE_LIMIT)
        assert sorted(open_requests(server)) == [1, 2]
        server.post("/continue_generation", {})
    assert sorted(future.result() for future in asked) == [200] * 3 + [503] * 9


def test_a_batch_is_spread_but_refused_as_one(server):
    body = generate_body(ENDLESS, ["one", "two"], rid=["fine", "unwelcome"], stream=True)
    assert server.post("/generate", body).status_code == 400
    wait_until(lambda: open_requests(server) == [0, 0])
    stream = OpenStream(server, ENDLESS, text=["one", "two"])
    assert open_requests(server) == [1, 1]
    abort_all(server, [stream])


def test_a_stop_string_frees_the_request_in_its_replica(server):
    for _ in range(2):
        body = generate_body(ENDLESS)
        body["sampling_params"]["stop_regex"] = "."
        assert server.post("/generate", body).json()["meta_info"]["completion_tokens"] < 5
    wait_until(lambda: open_requests(server) == [0, 0], timeout=10)


def test_weights_change_in_all_replicas_or_in_none(server, tmp_path):
    def answers():
        body = generate_body(2, ["same", "same"], return_logprob=True)
        return {
            str(r["meta_info"]["output_token_logprobs"])
            for r in server.post("/generate", body).json()
        }

    def update():
        return server.post("/update_weights_from_disk", {"model_path": str(tmp_path)}).json()

    before, weights = answers(), write_tiny_model(tmp_path, seed=1) / "model.safetensors"
    busy = OpenStream(server, ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(update)
        # The idle replica loads the weights, and still answers. The busy one will not find them.
        server.wait_for_log("The new weights are loaded")
        assert sorted(open_requests(server)) == [0, 1]
        weights.rename(tmp_path / "away")
        abort_all(server, [busy])
        assert not updating.result()["success"]
    assert answers() == before and len(before) == 1
    (tmp_path / "away").rename(weights)
    assert update()["success"]
    assert len(after := answers()) == 1 and after != before


def test_one_frozen_replica_is_unhealthy_though_the_other_streams(server):
    stream = OpenStream(server, ENDLESS)
    frozen = server.children()[f"scheduler DP{open_requests(server).index(0)}"]
    frozen.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: server.get("/health").status_code == 503)
    finally:
        frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: server.get("/health").status_code == 200)
    abort_all(server, [stream])


def test_a_killed_router_ends_the_requests_and_the_server(server):
    assert_all_stop([server], server.children()["router"].kill, "the router was killed")
