"""Metrics, as Prometheus sees them through any of several workers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import OpenStream, generate_body, serve

NAME = 'a "quoted" \\ name'


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--enable-metrics", "--metrics-prefix", "sglang", "--served-model-name", NAME)
    with serve(tiny_model, *flags, "--tokenizer-worker-num", 4, "--threads", 1) as server:
        yield server


def samples(server):
    text = server.request_afresh("GET", "/metrics").text
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    series = [(sample.name, *sorted(sample.labels.items())) for sample in found]
    assert len(series) == len(set(series))
    return found


def scrape(server):
    """The series that have the model's name as their only label."""
    return Counter(
        {
            sample.name.removeprefix("sglang:"): sample.value
            for sample in samples(server)
            if sample.labels == {"model_name": NAME}
        }
    )


def test_counters_equal_the_summed_usage_on_every_scrape(server):
    def ask(number):
        fields = {"text": "A shared start. " * 10 + str(number)}
        if number % 2:
            return OpenStream(server, 3, **fields).last_event()["meta_info"]
        body = generate_body(5, **fields)
        return server.request_afresh("POST", "/generate", body).json()["meta_info"]

    before = scrape(server)
    with ThreadPoolExecutor(8) as pool:
        metas = list(pool.map(ask, range(100)))
    expected = {
        "prompt_tokens_total": sum(meta["prompt_tokens"] for meta in metas),
        "cached_tokens_total": sum(meta["cached_tokens"] for meta in metas),
        "generation_tokens_total": 400,
        "num_requests_total": 100,
        "e2e_request_latency_seconds_count": 100,
        "time_to_first_token_seconds_count": 100,
        "queue_time_seconds_count": 100,
        "inter_token_latency_seconds_count": 300,
        "num_aborted_requests_total": 0,
    }
    assert expected["cached_tokens_total"]
    for _ in range(10):
        added = scrape(server) - before
        assert {name: added[name] for name in expected} == expected
    latency = sum(meta["e2e_latency"] for meta in metas)
    assert added["e2e_request_latency_seconds_sum"] == pytest.approx(latency)
    assert 0 < added["time_to_first_token_seconds_sum"] < latency


def test_gauges_are_current_and_return_to_idle(server):
    before = scrape(server)
    server.post("/pause_generation")
    streams = [OpenStream(server, 3) for _ in range(3)]
    assert scrape(server)["num_queue_reqs"] == 3
    server.post("/abort_request", {"abort_all": True})
    server.post("/continue_generation")
    for stream in streams:
        stream.last_event()
    after = scrape(server)
    assert (after - before)["num_aborted_requests_total"] == 3
    idle = (
        "num_queue_reqs",
        "num_running_reqs",
        "num_used_tokens",
        "token_usage",
        "gen_throughput",
    )
    assert {name: after.get(name) for name in idle} == dict.fromkeys(idle, 0)
    assert after["max_total_num_tokens"] == server.get("/server_info").json()["max_total_tokens"]
    assert "cache_hit_rate" in after


def test_clients_cannot_make_up_label_values(server):
    server.get('/made"up')
    server.get("/v1/models/made-up")
    server.client.request("PURGE", "/generate")
    replies = [s.labels for s in samples(server) if s.name == "sglang:http_responses_total"]
    assert {"endpoint": "other", "method": "GET", "status_code": "404"} in replies
    assert {"endpoint": "/generate", "method": "other", "status_code": "405"} in replies
    assert "made" not in str(replies)


def test_one_worker_with_the_default_prefix_does_not_count_warm_up(tiny_model):
    with serve(tiny_model, "--enable-metrics", "--served-model-name", NAME) as server:
        assert scrape(server).get("treadle:num_requests_total") == 0
        server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "n": 2})
        assert scrape(server)["treadle:num_requests_total"] == 2
