"""Plug-ins' routes, middleware, callers and live values, and the log line of a refusal."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.servers import PATIENCE, ROOT, OpenStream, generate_body, serve, wait_until
from treadle.limits import MAX_BODY_BYTES

PLUGGED_IN = (ROOT / "tests" / "server" / "plugged_in.py",)
USER, ADMIN = {"x-api-key": "user-key"}, {"x-api-key": "admin-key"}
KEYS = ("--api-key", "user-key", "--admin-api-key", "admin-key", "--threads", 1)
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
CALLS = {
    "/generate": generate_body(1),
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1, "stream": True},
    "/v1/chat/completions": CHAT | {"stream": True},
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [5]},
    "/ask": {"text": "Hi"},
}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = (*KEYS, "--tokenizer-worker-num", 2, "--enable-metrics")
    with serve(tiny_model, *flags, program=PLUGGED_IN) as server:
        yield server


def refusals(server, mark):
    server.wait_for_log(f"Refused .*{mark}")
    return re.findall(f"Refused .*{mark}.*", server.log())


def plugin_metrics(server):
    families = text_string_to_metric_families(server.get("/metrics", headers=USER).text)
    return {s.name: (f.type, s) for f in families for s in f.samples if ":plugin_" in s.name}


def test_every_worker_has_the_routes_and_the_middleware(server):
    workers = set()

    def both_have_answered():
        reply = server.request_afresh("POST", "/ask", {"text": "Hi"}, USER)
        assert reply.json() == "yes"
        workers.add(reply.headers["x-worker"])
        return len(workers) == 2

    wait_until(both_have_answered)
    metrics = server.get("/metrics", headers=USER).text
    assert 'http_responses_total{endpoint="/ask",method="POST",status_code="200"}' in metrics
    document = server.get("/openapi.json", headers=USER)
    assert "Question" in document.text.partition('"/ask"')[2]
    named = set(re.findall(r"#/components/schemas/(\w+)", document.text))
    assert named <= set(document.json()["components"]["schemas"])


@pytest.mark.parametrize(
    ("method", "path", "statuses"),
    [
        ("POST", "/ask", [401, 400, 401]),
        ("POST", "/values/usual", [401, 401, 200]),
        ("GET", "/open/a", [200, 200, 200]),
        ("POST", "/a/open", [200, 200, 200]),
        ("GET", "/open/a/b", [401, 404, 401]),
        ("GET", "/get_load", [401, 200, 401]),
        ("GET", "/flush_cache", [401, 401, 200]),  # replaced, but not opened
        ("GET", "/v1/models/open", [401, 404, 401]),  # an open route has this path, for POST
    ],
)
def test_each_route_has_its_key(server, method, path, statuses):
    replies = [server.client.request(method, path, headers=key) for key in ({}, USER, ADMIN)]
    assert [reply.status_code for reply in replies] == statuses


def test_a_plugins_route_replaces_ours_and_has_our_limits_and_errors(server):
    assert server.get("/get_load", headers=USER).json() == "replaced"
    assert server.post("/ask", {"text": 1}, headers=USER).json()["error"]["param"] == "body.text"
    for path in ("/ask", "/a/open", "/generate"):
        unannounced = iter([b" " * MAX_BODY_BYTES, b" "])
        assert server.client.post(path, content=unannounced, headers=USER).status_code == 413


@pytest.mark.parametrize("how", ["ours", "fastapi", "reply"])
def test_middleware_can_refuse(server, how):
    reply = server.get(f"/v1/models/{how}", headers=USER | {"x-stop": how})
    assert (reply.status_code, "the middleware says no" in reply.text) == (429, True)
    [line] = refusals(server, f"/v1/models/{how}")
    assert "with 429: 'the middleware says no" in line
    assert "the middleware says no" not in server.log().replace("429: 'the middleware", "")


def test_a_client_that_leaves_through_middleware_ends_its_request(server):
    server.post("/pause_generation", {"mode": "in_place"}, headers=ADMIN)
    try:
        OpenStream(server, 5, USER | {"x-who": "leaver"})._connection.close()
        server.wait_for_log("finished: leaver .* 0\n")
    finally:
        server.post("/continue_generation", headers=ADMIN)


@pytest.mark.parametrize("path", CALLS)
def test_the_hooks_know_the_caller_and_can_refuse_on_every_api(server, path):
    headers = USER | {"X-Who": path, "x-secret": "do-not-show"}
    assert server.post(path, CALLS[path], headers=headers).status_code == 200
    server.wait_for_log(f"finished: {path} 127.0.0.1 {{'stamped': True}} \\d")
    for status in (401, 403, 429):
        reply = server.post(path, CALLS[path], headers=headers | {"x-refuse": str(status)})
        assert (reply.status_code, reply.json()["error"]["message"]) == (status, "the hook says no")
    assert not re.search("do-not-show|user-key", server.log())  # where the scheduler prints all


def test_a_new_request_from_the_hook_keeps_its_caller_and_a_repeated_header_both_values(server):
    headers = [*USER.items(), ("x-rebuild", "1"), ("x-who", "one"), ("x-who", "two")]
    server.post("/generate", generate_body(), headers=headers)
    server.wait_for_log("finished: one, two .* 1\n")


def test_only_the_warm_up_is_the_warm_up(server):
    stale = {"x-treadle-warmup": server.wait_for_log(r"token: (\w+)")[1], "x-who": "late"}
    server.post("/generate", generate_body(), headers=USER | stale)
    assert server.get("/health_generate").status_code == 200
    log = server.log()
    assert "prepared: False early" in log and "prepared: False late" in log
    assert log.count("prepared: True") == log.count("scheduled: True") == 1


def test_live_values_are_those_of_now_and_of_all_processes(server):
    def live_values():
        values = server.request_afresh("GET", "/server_info", None, USER).json()["live_values"]
        return {it["name"]: it["value"] for it in values}

    before = live_values()["seen_total"]
    server.post("/generate", generate_body(), headers=USER)
    for _ in range(6):
        assert live_values() == {"workers": 2, "odd": 0.5, "seen_total": before + 1}
    metrics = plugin_metrics(server)
    kind, seen = metrics["treadle:plugin_seen_total"]
    assert (kind, seen.value, list(seen.labels)) == ("counter", before + 1, ["model_name"])
    kind, odd = metrics["treadle:plugin_odd"]
    assert (kind, odd.value, odd.labels["name"]) == ("gauge", 0.5, 'a"\\\n}')


def test_a_value_that_no_scraper_could_read_is_left_out(server):
    server.post("/values/two words", headers=ADMIN)
    try:
        assert plugin_metrics(server)["treadle:plugin_workers"][1].value == 1
        assert "Leaving out the values of Manager.live_values" in server.log()
    finally:
        server.post("/values/usual", headers=ADMIN)  # the same connection, so the same worker


def test_a_refusal_leaves_one_bounded_line_in_which_text_stays_text(server):
    server.get("/first%0A%1B[2J%E2%80%AE" + "x" * 5000 + "?key=in-the-query", headers=USER)
    [line] = refusals(server, "/first")
    assert "'GET /first\\n\\x1b[2J\\u202exx" in line and "with 404: 'Not Found" in line
    assert len(line) < 700 and "in-the-query" not in line
    server.post("/second", headers={"x-api-key": "a-wrong-key"})
    assert refusals(server, "/second") == [
        "Refused 'POST /second' from 127.0.0.1 with 401: \"a valid API key is needed, "
        "as 'Authorization: Bearer KEY' or 'x-api-key: KEY'\""
    ]
    server.post("/v1/chat/completions", CHAT | {"top_p": 77}, headers=USER)
    assert len(refusals(server, "with 400: 'top_p .* not 77")) == 1


def test_a_worker_without_memory_for_a_request_answers_503(server):
    reply = server.post("/generate", generate_body(), headers=USER | {"x-raise": "memory"})
    assert (reply.status_code, "too little memory" in reply.text) == (503, True)


def test_a_worker_without_file_descriptors_answers_503(server):
    reply = server.post("/generate", generate_body(), headers=USER | {"x-raise": "files"})
    assert reply.status_code == 503
    assert reply.json()["error"]["message"].endswith("now: Too many open files")


def test_a_scheduler_out_of_memory_gives_503_to_requests_at_every_stage(server):
    """The last to use this server."""
    waits = ("POST", "/generate", generate_body(), USER | {"x-wait": "1", "x-who": "waiter"})
    with (
        socket.create_connection(("127.0.0.1", server.port), PATIENCE) as unfinished,
        ThreadPoolExecutor() as threads,
    ):
        unfinished.sendall(
            b"POST /generate HTTP/1.1\r\nx-api-key: user-key\r\ncontent-length: 9\r\n\r\n{"
        )
        being_parsed = threads.submit(server.request_afresh, *waits)
        server.wait_for_log("prepared: False waiter")
        queued = server.post("/generate", generate_body(rid="hungry"), headers=USER)
        for reply in (queued, being_parsed.result()):
            assert (reply.status_code, "scheduler ran out of memory" in reply.text) == (503, True)
        with HTTPResponse(unfinished) as reply:
            reply.begin()
            assert reply.status == 503
    assert server.wait_for_exit() == 1


def test_over_grpc(tiny_model):
    def call(size=1, **metadata):
        request = pb.GenerateRequest(
            tokenized=pb.TokenizedInput(input_ids=[9], original_text="x" * size),
            sampling_params=pb.SamplingParams(max_new_tokens=2, ignore_eos=True),
        )
        pairs = [(name.replace("_", "-"), value) for name, value in metadata.items()]
        return SglangSchedulerStub(line).Generate(request, metadata=[*USER.items(), *pairs])

    def failure(responses):
        with pytest.raises(grpc.RpcError) as caught:
            list(responses)
        return caught.value.code().name, caught.value.details()

    def is_large_one_taken():
        with suppress(grpc.RpcError):
            return list(call(2**20))

    def raw(method, *frames):
        return line.stream_stream(method)(iter(frames), metadata=list(USER.items()))

    # With no memory to spare, one large body has the whole budget.
    script = "import runpy, treadle.server.body_budget as b; b.available_memory = lambda: 0;"
    program = ("-c", f"{script} runpy.run_path({str(PLUGGED_IN[0])!r}, {{}}, '__main__')")
    with (
        serve(tiny_model, *KEYS, "--grpc-mode", program=program) as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as line,
    ):
        assert server.log().count("prepared: True") == 1
        list(call(x_who="ada", x_blob_bin=b"\xff"))
        server.wait_for_log("finished: ada 127.0.0.1 {} 2\n")
        codes = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}
        for status, code in codes.items():
            assert failure(call(x_refuse=str(status))) == (code, "the hook says no")
            [logged] = refusals(server, code)
            assert logged.endswith(f"/Generate' from 127.0.0.1 with {code}: 'the hook says no'")

        service = "/sglang.grpc.scheduler.SglangScheduler"
        for method in (
            f"{service}/Generate",
            f"{service}/GetLoads",
            "/grpc.health.v1.Health/Check",
        ):
            for frames in ([b"\xff\xff\xff"], []):
                assert failure(raw(method, *frames))[0] == "INVALID_ARGUMENT"
        assert failure(raw("/no.Such/Method", b""))[0] == "UNIMPLEMENTED"
        assert len(refusals(server, "/no.Such/Method")) == 1

        large = call(2**20, x_wait="1", x_who="large")
        server.wait_for_log("prepared: False large")
        code, details = failure(call(2**20))
        assert (code, "too many large requests" in details) == ("UNAVAILABLE", True)
        assert list(call())
        large.cancel()
        wait_until(is_large_one_taken)
        assert failure(call(MAX_BODY_BYTES))[0] == "RESOURCE_EXHAUSTED"

        assert "Traceback" not in server.log()
        assert failure(call(x_raise="bug")) == ("INTERNAL", "internal error; see the server's log")
