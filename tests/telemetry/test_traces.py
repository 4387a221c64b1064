"""Spans, as an OTLP receiver on loopback gets them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from tests.servers import free_port, generate_body, serve
from tests.telemetry.otlp import Receiver, assert_whole_trace, receiving_grpc, traceparent
from treadle import ConfigError, Engine


@pytest.fixture
def grpc_receiver():
    with receiving_grpc() as receiver:
        yield receiver


@pytest.fixture
def http_receiver():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.endpoint = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield receiver
        server.shutdown()


def test_every_worker_and_api_traces_under_the_callers_span(tiny_model, grpc_receiver):
    flags = ("--enable-trace", "--otlp-traces-endpoint", grpc_receiver.endpoint)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "any"}
    calls = 3 * [
        ("/generate", generate_body(1)),
        ("/v1/chat/completions", chat),
        ("/v1/messages", chat),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "stream": True}),
    ]
    with serve(tiny_model, *flags, "--tokenizer-worker-num", 2) as server:
        for number, (path, body) in enumerate(calls, 1):
            server.request_afresh("POST", path, body, traceparent(number)).raise_for_status()
        for headers in (traceparent(99, sampled=False), {"traceparent": "nonsense"}):
            server.post("/generate", generate_body(), headers=headers).raise_for_status()
        server.process.terminate()  # which sends what is left
        assert server.wait_for_exit() == 0
    for number in range(1, len(calls) + 1):
        attributes = assert_whole_trace(grpc_receiver.spans, number)
        assert attributes["gen_ai.usage.output_tokens"].int_value == 1
    assert len({span.trace_id for span in grpc_receiver.spans}) == len(calls) + 1


def test_an_engine_traces_over_http(tiny_model, http_receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with Engine(
        tiny_model, enable_trace=True, otlp_traces_endpoint=http_receiver.endpoint
    ) as engine:
        engine.generate("Hi", {"max_new_tokens": 3}, rid="mine", trace_headers=traceparent(7))
    assert assert_whole_trace(http_receiver.spans, 7)["rid"].string_value == "mine"


def test_an_absent_collector_holds_up_neither_requests_nor_the_exit(tiny_model):
    flags = ("--enable-trace", "--otlp-traces-endpoint", f"127.0.0.1:{free_port()}")
    with serve(tiny_model, *flags) as server:
        assert server.post("/generate", generate_body()).status_code == 200
        server.children()["scheduler"].kill()
        assert server.wait_for_exit(timeout=5) == 1


@pytest.mark.parametrize("endpoint", ["", "localhost:port", "ftp://localhost", "[::1"])
def test_a_bad_endpoint_is_refused_before_loading(tiny_model, endpoint):
    with pytest.raises(ConfigError, match="--otlp-traces-endpoint"):
        Engine(tiny_model, enable_trace=True, otlp_traces_endpoint=endpoint)
