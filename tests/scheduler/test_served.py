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


def test_an_agent_reuses_more_of_a_recurrent_model_each_turn(tmp_path):
    layers = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    layers |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    write_tiny_model(
        tmp_path, architectures=["Qwen3_5ForCausalLM"], model_type="qwen3_5_text", **layers
    )
    messages, totals = [], []
    with serve(tmp_path, "--load-format", "dummy", "--threads", 1) as server:
        assert server.get("/server_info").json()["max_state_slots"] >= 48
        for turn in range(10):
            billing = f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"
            system = [{"type": "text", "text": part} for part in (billing, "Be brief. " * 40)]
            messages += [
                {"role": "system", "content": f"This is turn {turn}."},
                {"role": "user", "content": f"Tell me more about {turn}. " * 8},
            ]
            body = {"system": system, "messages": messages, "max_tokens": 20}
            usage = server.post("/v1/messages", body).json()["usage"]
            assert not totals or totals[-1] - 40 < usage["cache_read_input_tokens"] <= totals[-1]
            totals.append(usage["cache_read_input_tokens"] + usage["input_tokens"])
            messages.append({"role": "assistant", "content": "Not what it wrote."})
    assert totals[-1] > 900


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
