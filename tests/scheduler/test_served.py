"""The scheduler's promises, seen through a real server with a pool small enough to preempt."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.servers import OpenStream, generate_body, serve
from tests.tiny_model import write_tiny_model

FLAGS = ("--max-total-tokens", 256, "--max-running-requests", 8, "--chunked-prefill-size", 24)
PROMPT = list(range(1000, 1040))


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, *FLAGS, "--threads", 1, "--speculative-algorithm", "NGRAM") as server:
        yield server


def generate(server, input_ids, new, **sampling):
    params = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True, **sampling}
    body = {"input_ids": input_ids, "sampling_params": params, "return_logprob": True}
    reply = server.post("/generate", body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def logprobs(result):
    return result["meta_info"]["output_token_logprobs"]


def test_samples_share_their_prompt_and_survive_preemption(server, tiny_server):
    results = generate(server, PROMPT, 100, n=4)
    assert sorted(result["meta_info"]["cached_tokens"] for result in results) == [0, 32, 32, 32]
    prompts = [[token, *PROMPT] for token in range(10, 14)]
    results += generate(server, prompts, 100)
    assert any(result["meta_info"]["total_retractions"] for result in results)
    for result, prompt in zip(results, [PROMPT] * 4 + prompts, strict=True):
        assert logprobs(result) == logprobs(generate(tiny_server, prompt, 100))


def test_a_full_size_request_fits_after_dropped_streams(server):
    with ExitStack() as streams:
        for i in range(6):
            body = generate_body(200, f"Story {i} " * 10, stream=True)
            reply = streams.enter_context(server.client.stream("POST", "/generate", json=body))
            assert reply.status_code == 200
    assert len(generate(server, list(range(3000, 3250)), 6)["output_ids"]) == 6


def test_after_an_update_under_load_replies_match_a_fresh_server(tiny_server, tmp_path):
    expected = logprobs(generate(tiny_server, PROMPT, 20))
    with serve(write_tiny_model(tmp_path, seed=1), *FLAGS, "--threads", 1) as server:
        before = logprobs(generate(server, PROMPT, 20))
        new_weights = tiny_server.get("/model_info").json()["model_path"]
        stream = OpenStream(server, 200)
        with ThreadPoolExecutor(6) as pool:
            during = [pool.submit(generate, server, PROMPT, 20) for _ in range(6)]
            update = server.post("/update_weights_from_disk", {"model_path": new_weights})
            assert stream.last_event()["meta_info"]["completion_tokens"] == 200
        assert update.json()["success"] and before != expected
        assert all(logprobs(reply.result()) in (before, expected) for reply in during)
        assert logprobs(generate(server, PROMPT, 20)) == expected
