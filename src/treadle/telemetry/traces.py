"""OpenTelemetry spans for each request.

A request carries the times of its stages home, and its worker makes all the spans at the end.
So the scheduler and the detokenizer neither import the SDK nor spend time on it.
"""

import os

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from treadle.messages import RequestStats
from treadle.telemetry.records import RequestRecord
from treadle.telemetry.trace_settings import export_url, uses_http


class Tracer:
    """It has a provider of its own, and leaves the program's global one alone."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "treadle")}
        resource = Resource.create(service | {"process.pid": os.getpid()})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(export_url(endpoint))))
        self._tracer = self._provider.get_tracer("treadle")
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name

    def on_tokens(self, sequence: RequestRecord, count: int, now: float) -> None:
        """Spans are per stage, not per token."""

    def on_finish(self, sequence: RequestRecord) -> None:
        finish, rid = sequence.finish, sequence.request.rid
        assert finish
        request_span = self._tracer.start_span(
            f"Req {rid[:8]}",
            context=self._propagator.extract(sequence.input.trace_headers),
            kind=SpanKind.SERVER,
            start_time=_nanoseconds(sequence.received_at),
            attributes={
                "rid": rid,
                "gen_ai.request.model": self._model_name,
                "gen_ai.usage.input_tokens": sequence.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": sequence.cached_tokens,
                "gen_ai.usage.output_tokens": sequence.completion_tokens,
                "gen_ai.response.finish_reasons": [finish.type],
            },
        )
        if finish.status:
            request_span.set_status(StatusCode.ERROR, finish.message)
        context = set_span_in_context(request_span)
        starts = [(name, _nanoseconds(at)) for name, at in _stage_starts(sequence) if at]
        ends = [at for _, at in starts[1:]] + [_nanoseconds(sequence.finished_at)]
        for (name, start), end in zip(starts, ends, strict=True):
            self._tracer.start_span(name, context=context, start_time=start).end(end)
        request_span.end(ends[-1])

    def close(self) -> None:
        """Send what is left. It blocks for as long as an absent collector is retried."""
        self._provider.shutdown()


def _stage_starts(sequence: RequestRecord) -> list[tuple[str, float]]:
    """Each stage lasts until the next. One that was never reached starts at 0."""
    stats = sequence.stats or RequestStats()
    return [
        ("tokenize", sequence.received_at),
        ("dispatch", sequence.tokenized_at),
        ("prefill_waiting", stats.queued_at),
        ("prefill_forward", stats.started_at),
        ("decode_loop", stats.first_token_at),
        ("detokenize", stats.reported_at),
    ]


def _exporter(url: str) -> SpanExporter:
    if uses_http():
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(url)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(url)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
