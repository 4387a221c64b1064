"""How a server starts, fails and stops, with real processes."""

import os
import re
import signal
import socket
import time
from contextlib import suppress
from http.client import IncompleteRead

import httpx2
import psutil
import pytest

from tests.servers import (
    READY_LINE,
    RIGGED,
    OpenStream,
    Server,
    free_port,
    generate_body,
    is_gone,
    serve,
    wait_until,
)
from tests.tiny_model import write_tiny_model

TWO_WORKERS = ("--tokenizer-worker-num", 2)
SLOW = ("--step-seconds", 0.02, "--threads", 1)
ENDLESS = 8000  # tokens; minutes, at that pace


def assert_nothing_is_left(server, children):
    assert children
    wait_until(lambda: all(map(is_gone, children.values())), timeout=10)
    assert not list(server.temp_dir.iterdir())


def test_a_taken_port_is_refused_before_any_process_starts(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server(tiny_model, "--port", port) as server:
            assert server.wait_for_exit() == 2
            [line] = server.log().splitlines()
            assert f":{port}" in line and "--port" in line


def test_the_port_is_held_while_the_model_loads(tiny_model):
    port = free_port()
    with Server(tiny_model, "--port", port, "--hang-in", "scheduler", program=RIGGED) as first:
        first.wait_for_log("visited scheduler")
        url = f"http://127.0.0.1:{port}"
        for reply in (first.get(f"{url}/health"), first.post(f"{url}/generate", "x" * 10**6)):
            assert reply.status_code == 503
            assert reply.json()["error"]["message"] == "the model is loading"
        with Server(tiny_model, "--port", port) as second:
            assert second.wait_for_exit() == 2


def test_a_second_server_cannot_join_the_workers_of_the_first(tiny_model):
    with (
        serve(tiny_model, *TWO_WORKERS) as first,
        Server(tiny_model, *TWO_WORKERS, "--port", first.port) as second,
    ):
        assert second.wait_for_exit() == 2


def test_the_context_is_fitted_to_a_small_pool_and_the_server_survives_its_limits(tmp_path):
    model = write_tiny_model(tmp_path, max_position_embeddings=1_000_000)
    with serve(model, "--max-total-tokens", 512) as server:
        assert "context_length is 512, not the model's 1000000" in server.log()
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 512
        body = generate_body(12, text=None, input_ids=[[token] * 500 for token in range(9, 17)])
        results = server.post("/generate", body).json()
        assert [len(result["output_ids"]) for result in results] == [12] * 8
    with Server(model, "--max-total-tokens", 512, "--context-length", 600) as server:
        assert server.wait_for_exit() == 2
        assert "use 512 or less" in server.log()


def test_missing_weights_end_the_start_in_one_line(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    with Server(tmp_path, "--max-total-tokens", 8192) as server:
        assert server.wait_for_exit() == 1
        [line] = server.log().splitlines()
        assert "model.safetensors" in line
        assert not list(server.temp_dir.iterdir())


def test_the_summary_has_limits_and_phase_times(tiny_server):
    assert re.search(r"Limits: context 8192, KV pool \d+ tokens", tiny_server.log())
    assert re.search(r"Started in [\d.]+ s: plan .*load .*warm-up [\d.]+", tiny_server.log())


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("scheduler", "the scheduler failed: RuntimeError: rigged to fail"),
        ("detokenizer", "the detokenizer failed: RuntimeError: rigged to fail"),
        ("other-worker", "the tokenizer worker 1 failed: RuntimeError: rigged to fail"),
        ("warm-up", "warm-up failed: RuntimeError: rigged to fail"),
        ("warm-up-result", "warm-up failed: execute_warmup_func returned False"),
    ],
)
def test_a_failed_start_stops_the_server_with_the_reason(tiny_model, place, message):
    with Server(tiny_model, *TWO_WORKERS, "--fail-in", place, program=RIGGED) as server:
        assert server.wait_for_exit() == 1
        log = server.log()
        assert message in log.splitlines()[-1]
        assert READY_LINE not in log and "visited callback" not in log
        assert not any(psutil.pid_exists(int(pid)) for pid in re.findall(r" in (\d+) with", log))
        assert not list(server.temp_dir.iterdir())


@pytest.mark.parametrize("name", ["scheduler", "detokenizer", "tokenizer worker 1"])
def test_a_child_that_is_killed_while_loading_is_named(tiny_model, name):
    with Server(tiny_model, *TWO_WORKERS, "--hang-in", "scheduler", program=RIGGED) as server:
        server.wait_for_log("visited first-worker")
        children = server.children()
        children[name].kill()
        assert server.wait_for_exit() == 1
        assert f"the {name} was killed by SIGKILL" in server.log()
        assert_nothing_is_left(server, children)


@pytest.mark.parametrize("name", ["scheduler", "detokenizer", "tokenizer worker 1"])
def test_a_child_that_is_killed_mid_stream_fails_open_requests(tiny_model, name):
    with serve(tiny_model, *TWO_WORKERS, *SLOW, program=RIGGED) as server:
        streams = [OpenStream(server, ENDLESS) for _ in range(24)]
        children = server.children()
        children[name].kill()
        assert server.wait_for_exit(timeout=5) == 1
        assert f"the {name} was killed by SIGKILL" in server.log().splitlines()[-1]
        told = 0
        for stream in streams:
            try:
                assert f"the {name} was killed" in stream.last_event()["error"]["message"]
                told += 1
            except (IncompleteRead, ConnectionError):  # the dead worker's own clients
                assert name == "tokenizer worker 1"
        assert told
        assert_nothing_is_left(server, children)


def test_an_exception_in_the_scheduler_reaches_the_client_and_the_log(tiny_model):
    with serve(tiny_model, program=RIGGED) as server:
        reply = server.post("/generate", generate_body(rid="crash"))
        assert reply.status_code == 503
        assert "the scheduler failed: RuntimeError: rigged to crash" in reply.text
        assert server.wait_for_exit(timeout=5) == 1
        assert "in check_request" in server.log()


def test_a_killed_launcher_leaves_nothing_behind_and_its_port_free(tiny_model):
    flags = (*TWO_WORKERS, *SLOW, "--port", free_port(), "--enable-metrics")
    for state in ("busy", "loading", "idle"):
        hang = ("--hang-in", "scheduler") if state == "loading" else ()
        with Server(tiny_model, *flags, *hang, program=RIGGED) as server:
            if state == "loading":
                server.wait_for_log("visited first-worker")
            else:
                server.wait_until_ready()
            streams = [OpenStream(server, ENDLESS) for _ in range(4 if state == "busy" else 0)]
            children = server.children()
            assert list(server.temp_dir.iterdir())
            os.killpg(server.process.pid, signal.SIGKILL)
            assert_nothing_is_left(server, children)
            for stream in streams:
                with pytest.raises((IncompleteRead, ConnectionError)):
                    stream.last_event()


@pytest.mark.parametrize("whom", ["the launcher", "every process"])
def test_sigterm_lets_open_streams_finish(tiny_model, whom):
    with serve(tiny_model, *TWO_WORKERS, "--threads", 1) as server:
        server.post("/pause_generation", {"mode": "in_place"})
        streams = [OpenStream(server, 50) for _ in range(5)]
        children = server.children()
        os.killpg(server.process.pid, signal.SIGTERM)
        for child in children.values() if whom == "every process" else ():
            child.terminate()

        def statuses(*request):
            return {server.request_afresh(*request).status_code for _ in range(20)}

        wait_until(lambda: statuses("GET", "/health") == {503})
        assert statuses("POST", "/generate", generate_body()) == {503}
        assert server.post("/continue_generation").status_code == 200
        assert [len(stream.last_event()["output_ids"]) for stream in streams] == [50] * 5
        assert server.wait_for_exit() == 0
        assert "Traceback" not in server.log()
        assert_nothing_is_left(server, children)


@pytest.mark.parametrize("deadline", [0.2, 600])
def test_the_deadline_or_a_second_signal_ends_the_drain(tiny_model, deadline):
    flags = (*TWO_WORKERS, *SLOW, "--drain-timeout", deadline)
    with serve(tiny_model, *flags, program=RIGGED) as server:
        streams = [OpenStream(server, ENDLESS) for _ in range(8)]
        server.process.terminate()
        if deadline == 600:
            server.wait_for_log("Draining")
            server.process.send_signal(signal.SIGINT)
        assert server.wait_for_exit() == 0
        for stream in streams:
            assert stream.last_event()["error"]["message"] == "the server is shutting down"


def test_the_deadline_holds_while_a_worker_is_still_starting(tiny_model):
    flags = (*TWO_WORKERS, "--hang-in", "other-worker", "--drain-timeout", 0, "--port", free_port())
    with Server(tiny_model, *flags, program=RIGGED) as server:

        def first_worker_is_up():
            with suppress(httpx2.TransportError):
                return "warming up" in server.get(f"http://127.0.0.1:{flags[-1]}/health").text

        wait_until(first_worker_is_up)
        children = server.children()
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert READY_LINE not in server.log()
        assert_nothing_is_left(server, children)


@pytest.mark.parametrize("place", ["first-worker", "scheduler", "warm-up", "callback"])
def test_ctrl_c_is_clean_at_any_moment(tiny_model, place):
    with Server(tiny_model, "--hang-in", place, program=RIGGED) as server:
        server.wait_for_log("visited first-worker")
        server.wait_for_log(f"visited {place}")
        children = server.children()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.wait_for_exit() == 0
        assert "Traceback" not in server.log()
        assert_nothing_is_left(server, children)


def test_a_frozen_scheduler_turns_health_off_and_fails_requests_until_it_thaws(tiny_model):
    with serve(tiny_model, "--health-timeout", 0.5, "--watchdog-timeout", 2) as server:
        server.post("/pause_generation", {"mode": "in_place"})
        queued = OpenStream(server, 4)
        scheduler = server.children()["scheduler"]
        scheduler.suspend()
        wait_until(lambda: server.get("/health").status_code == 503, timeout=10)
        assert server.get("/health_generate").status_code == 503
        assert "stuck" in queued.last_event()["error"]["message"]
        assert server.post("/generate", generate_body()).status_code == 503
        scheduler.resume()
        wait_until(lambda: server.get("/health").status_code == 200)
        server.post("/continue_generation")
        assert server.post("/generate", generate_body()).status_code == 200
        assert server.get("/get_load").json()[0]["num_reqs"] == 0


def test_a_prefill_longer_than_the_health_timeout_is_healthy(tiny_model):
    flags = (*SLOW, "--max-tokens", 5, "--health-timeout", 3, "--watchdog-timeout", 3)
    with serve(tiny_model, *flags, program=RIGGED) as server:
        stream = OpenStream(server, 1, text=None, input_ids=[9] * 1000)  # 200 steps: over 4 s
        polls = 0
        while server.get("/get_load").json()[0]["num_reqs"]:
            assert server.get("/health").status_code == 200
            assert server.get("/health_generate").status_code == 200
            polls += 1
            time.sleep(0.1)
        assert polls > 1
        assert stream.last_event()["meta_info"]["finish_reason"]["type"] == "length"
