"""Dropped clients, aborts, pauses, the cache and weight updates, on a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.native.helpers import (
    ENDLESS,
    generate,
    greedy,
    load,
    paused,
    raw_post,
    read_until,
    stream,
    wait_for_requests,
)
from tests.servers import serve, wait_until
from tests.tiny_model import write_tiny_model


def write_model(folder, **config):
    model = write_tiny_model(folder, max_position_embeddings=2**18, **config)
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its context is so long that no request in these tests reaches the end by itself."""
    model = write_model(tmp_path_factory.mktemp("long"))
    with serve(model, "--threads", 1, "--sse-keepalive-interval", 0.05) as server:
        server.model = model
        yield server


def is_idle(server):
    return load(server) == {"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_dropped_client_frees_all_its_sequences(server, phase, streams):
    prompt = [9] * (200_000 if phase == "prefill" else 3)
    body = {"input_ids": prompt, "sampling_params": ENDLESS | {"n": 4}, "stream": streams}
    if phase == "queued":
        with paused(server):
            with raw_post(server, body):
                wait_for_requests(server, 4)
            wait_until(lambda: is_idle(server))
    else:
        with raw_post(server, body):
            wait_until(lambda: (now := load(server))["num_reqs"] > now["num_waiting_reqs"])
        wait_until(lambda: is_idle(server))
    assert "Traceback" not in server.log()


def test_a_silent_stream_gets_comments(server):
    body = {"text": "a", "sampling_params": greedy(), "stream": True}
    with paused(server):
        connection = raw_post(server, body)
        assert b"data:" not in read_until(connection, b": keep-alive\n\n")
    with connection:
        read_until(connection, b"data: [DONE]")


def test_either_eos_id_stops(server):
    for eos in (2, 77):
        params = greedy(3, logit_bias={eos: 100})
        assert generate(server, params, text="a")["output_ids"] == [eos]
        assert generate(server, params | {"ignore_eos": True}, text="a")["output_ids"] == [eos] * 3


def test_abort_takes_the_exact_id_and_keeps_partial_output(server):
    with ThreadPoolExecutor() as threads:
        short = threads.submit(generate, server, ENDLESS, text="a", rid="a1")
        long = threads.submit(stream, server, ENDLESS, text="a", rid="a10")
        try:
            wait_until(lambda: (now := load(server))["num_reqs"] == 2 and now["num_tokens"] > 200)
            assert server.post("/flush_cache").status_code == 400
            assert server.post("/abort_request", {"rid": "unknown"}).status_code == 200
            server.post("/abort_request", {"rid": "a1"})
            assert load(server)["num_reqs"] == 1
        finally:
            server.post("/abort_request", {"abort_all": True})
    results = short.result(), long.result()[-1]
    assert [result["meta_info"]["finish_reason"]["type"] for result in results] == ["abort"] * 2
    assert any(result["output_ids"] for result in results)


def test_flushing_empties_the_cache(server):
    def cached():
        return generate(server, input_ids=list(range(40)))["meta_info"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    assert server.get("/flush_cache").status_code == 200
    assert cached() == 0


def test_info_routes_and_their_old_names(server):
    model, info = server.get("/model_info").json(), server.get("/server_info").json()
    assert model == server.get("/get_model_info").json()
    assert info.keys() == server.get("/get_server_info").json().keys()
    assert (model["model_type"], model["architectures"]) == ("llama", ["LlamaForCausalLM"])
    assert info["model_path"] == model["model_path"] == str(server.model)
    memory = info["internal_states"][0]["memory_usage"]
    assert memory["token_capacity"] == info["max_total_num_tokens"] >= info["context_length"]
    assert memory["weight"] > 0 and info["max_running_requests"] <= info["max_tokens"]


def test_a_weight_update_is_all_or_nothing(server, tmp_path):
    def update(folder, **fields):
        return server.post("/update_weights_from_disk", {"model_path": str(folder), **fields})

    def ask():
        return generate(server, input_ids=list(range(40)), return_logprob=True)["meta_info"]

    def write(name, **config):
        return write_model(tmp_path / name, seed=1, **config)

    before, cut = ask(), write("cut")
    weights = cut / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    for bad in (tmp_path / "missing", cut, write("wider", intermediate_size=128)):
        reply = update(bad)
        assert (reply.status_code, reply.json()["success"]) == (400, False)
        assert ask()["output_token_logprobs"] == before["output_token_logprobs"]

    with raw_post(server, {"text": "a", "sampling_params": ENDLESS}) as running:
        wait_for_requests(server, 1)
        reply = update(write("new"), weight_version="v2", abort_all_requests=True)
        assert reply.json()["success"], reply.text
        read_until(running, b'"abort"')
    after = ask()
    assert (after["weight_version"], after["cached_tokens"]) == ("v2", 0)
    assert after["output_token_logprobs"] != before["output_token_logprobs"]
    assert server.get("/model_info").json()["model_path"] == str(tmp_path / "new")
    assert update(server.model).json()["success"]
    assert ask()["output_token_logprobs"] == before["output_token_logprobs"]


def test_the_load_in_both_of_its_forms(tiny_server):
    with paused(tiny_server), raw_post(tiny_server, {"input_ids": [9] * 7}):
        wait_for_requests(tiny_server, 1)
        report = tiny_server.get("/v1/loads?include=core&dp_rank=0").json()
        old = tiny_server.get("/get_load").json()
    wait_for_requests(tiny_server, 0)
    [replica] = report["loads"]
    assert old == [{"dp_rank": 0, "num_reqs": 1, "num_waiting_reqs": 1, "num_tokens": 7}]
    assert (replica["num_running_reqs"], replica["num_waiting_reqs"]) == (0, 1)
    assert replica["num_total_tokens"] == report["aggregate"]["total_tokens"] == 7


@pytest.mark.parametrize("query", ["dp_rank=1", "dp_rank=-1", "dp_rank=x", "format=prometheus"])
def test_a_bad_query_for_the_load_is_named(tiny_server, query):
    reply = tiny_server.get(f"/v1/loads?{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, query.partition("=")[0])
