"""An OTLP receiver on loopback, and what a request's spans must look like."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

STAGES = ["tokenize", "dispatch", "prefill_waiting", "prefill_forward", "decode_loop", "detokenize"]
CALLER_SPAN = "00f067aa0ba902b7"


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()


@contextmanager
def receiving_grpc():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(None).wait()


def traceparent(number, sampled=True):
    return {"traceparent": f"00-{number:032x}-{CALLER_SPAN}-0{int(sampled)}"}


def assert_whole_trace(spans, number):
    spans = [span for span in spans if span.trace_id == number.to_bytes(16)]
    [request] = [span for span in spans if span.parent_span_id.hex() == CALLER_SPAN]
    stages = [span for span in spans if span.parent_span_id == request.span_id]
    assert [span.name for span in stages] == STAGES
    assert stages[0].start_time_unix_nano == request.start_time_unix_nano
    assert stages[-1].end_time_unix_nano == request.end_time_unix_nano
    for earlier, later in pairwise(stages):
        assert earlier.start_time_unix_nano <= earlier.end_time_unix_nano
        assert earlier.end_time_unix_nano == later.start_time_unix_nano
    return {attribute.key: attribute.value for attribute in request.attributes}
