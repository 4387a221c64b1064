"""Large bodies, clients that stall, silent streams and numbers that are not finite."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.server.native.helpers import (
    ENDLESS,
    generate,
    greedy,
    paused,
    raw_post,
    read_until,
    wait_for_requests,
)
from tests.servers import IMPATIENT, PATIENCE, generate_body, peak_mib, serve
from tests.tiny_model import CONFIG, random_tensors, write_safetensors, write_tiny_model
from treadle import limits

POISON = 777  # its embedding is NaN
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = CONFIG | {"tie_word_embeddings": False, "max_position_embeddings": 2**18}
    model, tensors = (
        write_tiny_model(tmp_path_factory.mktemp("m"), **config),
        random_tensors(config),
    )
    tensors["model.embed_tokens.weight"][POISON] = float("nan")
    write_safetensors(model / "model.safetensors", tensors)
    flags = ("--threads", 1, "--sse-keepalive-interval", 0.05, "--speculative-algorithm", "NGRAM")
    with serve(model, *flags, program=IMPATIENT) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("path", BODIES)
def test_a_silent_stream_gets_comments_between_whole_events(server, path):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    with paused(server):
        connection.request("POST", path, json.dumps(BODIES[path] | {"stream": True}))
        reply, lines = connection.getresponse(), []
        while lines.count(b": keep-alive\n") < 2:
            lines.append(reply.readline())
            assert lines[-1]
    *blocks, rest = (b"".join(lines) + reply.read()).decode().split("\n\n")
    connection.close()
    events = [block for block in blocks if block != ": keep-alive"]
    assert not rest and all(re.fullmatch(r"(event: \S+\n)?data: .+", event) for event in events)
    assert re.search(r"\[DONE\]|response\.incomplete|message_stop", events[-1])


@pytest.mark.parametrize("path", BODIES)
def test_a_number_that_is_not_finite_is_named(server, path):
    names = "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty"
    for word in ("NaN", "Infinity", "-Infinity", "1e999"):
        for name, value in (*((name, "@") for name in names.split()), ("logit_bias", {"5": "@"})):
            body = json.dumps(BODIES[path] | {"stream": True, name: value}).replace('"@"', word)
            reply = server.client.post(path, content=body)
            assert reply.status_code == 400 and name in reply.json()["error"]["message"]
    assert server.post(path, BODIES[path] | {"repetition_penalty": 0}).status_code == 400


def test_a_request_that_goes_nan_fails_alone_and_spoils_no_page(server):
    def good():
        result = generate(server, greedy(20), input_ids=[5, 6, 7], return_logprob=True)
        return result["meta_info"]["output_token_logprobs"]

    expected = good()
    with ThreadPoolExecutor() as threads:
        with paused(server):
            bad = threads.submit(server.post, "/generate", {"input_ids": [POISON] * 40})
            beside = threads.submit(good)
            wait_for_requests(server, 2)
        assert beside.result() == expected
    assert bad.result().status_code == 500 and bad.result().json()["error"]["message"]
    assert server.post("/flush_cache").status_code == 200
    assert good() == expected


def test_speculation_is_reported_with_the_result(server):
    meta = generate(server, greedy(40, logit_bias={9: 100}), input_ids=[9] * 20)["meta_info"]
    assert meta["spec_accept_rate"] == 1
    assert 1 < meta["spec_accept_length"] <= 9
    assert meta["spec_verify_ct"] * meta["spec_accept_length"] == pytest.approx(39, abs=2)
    assert "spec_verify_ct" not in generate(server, greedy(1), text="a")["meta_info"]


def test_a_client_that_stops_reading_is_dropped_and_its_request_ends(server):
    body = {"text": "a", "sampling_params": ENDLESS, "stream": True}
    with raw_post(server, body | {"return_logprob": True, "top_logprobs_num": 20}) as connection:
        read_until(connection, b"data:")
        wait_for_requests(server, 0)


def test_a_body_that_stops_coming_is_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert read_until(connection, b"no more of the request body").startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("item", "count"), [(b"[]", limits.MAX_JSON_OBJECTS), (b"1", limits.MAX_JSON_VALUES)]
)
def test_a_body_of_too_many_values_is_refused(server, item, count):
    reply = server.client.post("/generate", content=b'{"a": [%b]}' % b",".join([item] * count))
    assert reply.status_code == 413 and f"more than {count}" in reply.text


def test_a_long_prompt_is_scored_in_bounded_memory(server):
    scheduler = server.children()["scheduler"].pid
    before = peak_mib(scheduler)
    body = {"prompt": [9] * 1500, "echo": True, "logprobs": 1, "max_tokens": 0}
    [choice] = server.post("/v1/completions", body).json()["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == 1500
    assert peak_mib(scheduler) - before < 64  # all the logits come to 280 MiB


def test_a_long_text_is_tokenized_in_bounded_memory_while_others_are_served(server):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the earlier peak
    before, served = peak_mib(server.process.pid), 0
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.post, "/tokenize", {"prompt": " word" * 400_000})
        while not reply.done():
            generate(server, greedy(1), text="a")
            served += 1
    assert reply.result().json()["count"] == 400_000 and served > 3
    assert peak_mib(server.process.pid) - before < 80  # in one piece it takes over 150 MiB


def test_both_salts_may_have_their_whole_length(server):
    longest = "a" * limits.MAX_NAME_CHARS
    generate(server, greedy(1), text="a", cache_salt=longest, extra_key=longest)
    reply = server.post("/v1/completions", {"prompt": "a", "extra_key": longest + "a"})
    assert reply.json()["error"]["param"] == "extra_key"


def test_keep_alive_comments_can_be_turned_off(tiny_model):
    with serve(tiny_model, "--threads", 1, "--sse-keepalive-interval", 0) as server:
        reply = server.post("/generate", generate_body(20, stream=True))
    assert all(event.startswith("data: ") for event in reply.text.strip().split("\n\n"))
