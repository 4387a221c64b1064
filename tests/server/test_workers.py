"""Several tokenizer workers behave as one server, with every hook."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.servers import READY_LINE, RIGGED, OpenStream, generate_body, is_gone, serve, wait_until

WORKERS = 4


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--tokenizer-worker-num", WORKERS, "--max-queued-requests", 20, "--threads", 1)
    with serve(tiny_model, *flags, "--motto", "go on", program=RIGGED) as server:
        server.wait_for_log("visited callback")
        yield server
        assert "Traceback" not in server.log(), server.log()


def pids_that_visited(server, place):
    found = re.findall(rf"visited {place} in (\d+) with motto 'go on'", server.log())
    return sorted(map(int, found))


def test_each_hook_runs_once_in_its_process_and_gets_the_added_field(server):
    children = {name: child.pid for name, child in server.children().items()}
    assert pids_that_visited(server, "scheduler") == [children.pop("scheduler")]
    assert pids_that_visited(server, "detokenizer") == [children.pop("detokenizer")]
    assert pids_that_visited(server, "other-worker") == sorted(children.values())
    assert len(children) == WORKERS - 1
    for place in ("first-worker", "warm-up", "callback"):
        assert pids_that_visited(server, place) == [server.process.pid]
    assert server.get("/server_info").json()["motto"] == "go on"


def test_all_workers_start_then_warm_up_then_turn_healthy_then_call_back(server):
    log = server.log()
    steps = ("during warm-up: [503]", READY_LINE, "at the callback: [200]")
    places = [log.rindex("visited other-worker"), *map(log.index, steps)]
    assert places == sorted(places)


def test_every_worker_serves_and_each_reply_goes_to_its_owner(server):
    def ask(length):
        body = generate_body(1 + length % 7, text=None, input_ids=[9] * length, rid="who")
        meta = server.request_afresh("POST", "/generate", body).json()["meta_info"]
        assert (meta["prompt_tokens"], meta["completion_tokens"]) == (length, 1 + length % 7)
        return meta["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, range(1, 101)))) == WORKERS


def test_a_pause_holds_on_every_worker(server):
    server.request_afresh("POST", "/pause_generation")
    streams = [OpenStream(server, 3) for _ in range(20)]
    for _ in range(10):
        assert server.request_afresh("GET", "/get_load").json()[0]["num_waiting_reqs"] == 20
    server.request_afresh("POST", "/continue_generation")
    assert [len(stream.last_event()["output_ids"]) for stream in streams] == [3] * 20


def test_an_abort_finds_exactly_its_id_through_any_worker(server):
    server.request_afresh("POST", "/pause_generation")
    streams = {rid: OpenStream(server, 3, rid=rid) for i in range(8) for rid in (f"a{i}", f"a{i}0")}
    for i in range(8):
        server.request_afresh("POST", "/abort_request", {"rid": f"a{i}"})
    server.request_afresh("POST", "/continue_generation")
    for rid, stream in streams.items():
        ending = stream.last_event()["meta_info"]["finish_reason"]["type"]
        assert ending == ("abort" if len(rid) == 2 else "length")


def test_the_queue_limit_is_the_servers_and_every_request_gets_one_ending(server):
    server.request_afresh("POST", "/pause_generation")
    with ThreadPoolExecutor(50) as pool:
        request = ("POST", "/generate", generate_body())
        replies = [pool.submit(server.request_afresh, *request) for _ in range(50)]
        try:
            wait_until(lambda: sum(reply.done() for reply in replies) == 30)
        finally:
            server.request_afresh("POST", "/continue_generation")
    assert sorted(reply.result().status_code for reply in replies) == [200] * 20 + [503] * 30


def test_every_worker_has_every_stored_response(server):
    previous, sizes = None, []
    for _ in range(12):
        body = {"input": "Hello", "max_output_tokens": 1, "previous_response_id": previous}
        reply = server.request_afresh("POST", "/v1/responses", body).json()
        previous = reply["id"]
        sizes.append(reply["usage"]["input_tokens"])
    assert sizes == sorted(set(sizes))


def test_a_frozen_worker_turns_health_off_and_at_last_stops_the_server(tiny_model):
    flags = ("--tokenizer-worker-num", 2, "--health-timeout", 0.5, "--watchdog-timeout", 4)
    with serve(tiny_model, *flags, "--threads", 1, program=RIGGED) as server:
        # The client keeps its one connection, and so its worker.
        own = int(server.post("/generate", generate_body(rid="who")).json()["meta_info"]["id"])
        main, child = psutil.Process(server.process.pid), server.children()["tokenizer worker 1"]
        number, other = (1, child) if own == main.pid else (0, main)
        other.suspend()
        wait_until(lambda: f"worker {number} is stuck" in server.get("/health").text, timeout=10)
        other.resume()
        wait_until(lambda: server.get("/health").status_code == 200)
        child.suspend()
        assert server.wait_for_exit() == 1
        assert "EngineError: the tokenizer worker 1 is stuck" in server.log()
        assert is_gone(child)


def test_ready_means_that_all_of_ten_workers_serve(tiny_model):
    with serve(tiny_model, "--tokenizer-worker-num", 10, "--threads", 1, program=RIGGED) as server:
        children = server.children()
        workers = {child.pid for name, child in children.items() if "worker" in name}
        answered, body = set(), generate_body(1, rid="who")

        def all_have_answered():
            reply = server.request_afresh("POST", "/generate", body)
            answered.add(int(reply.json()["meta_info"]["id"]))
            return len(answered) == 10

        wait_until(all_have_answered)
        assert answered == workers | {server.process.pid}
        assert server.children() == children
