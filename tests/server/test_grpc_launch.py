"""gRPC goes through the same launcher, hooks, warm-up, key, metrics and drain as HTTP."""

import re

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as stubs

from tests.servers import IMPATIENT, RIGGED, serve, wait_until
from tests.telemetry.otlp import assert_whole_trace, receiving_grpc, traceparent
from tests.tiny_model import write_tiny_model

KEY = {"authorization": "Bearer made-up"}


def test_grpc_mode_shares_everything_with_http(tiny_model):
    flags = ("--grpc-mode", "--enable-metrics", "--tokenizer-worker-num", 2, "--api-key", "made-up")
    request = pb.GenerateRequest(
        tokenized=pb.TokenizedInput(input_ids=[9]),
        sampling_params=pb.SamplingParams(max_new_tokens=50, ignore_eos=True),
        stream=True,
    )
    with (
        serve(tiny_model, *flags, "--step-seconds", 0.02, program=RIGGED) as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as line,
    ):
        server.wait_for_log("visited callback")
        visits = re.findall(r"visited (\S+)", server.log())
        assert len(visits) == len(set(visits)) == 6

        generate = stubs.SglangSchedulerStub(line).Generate
        with pytest.raises(grpc.RpcError) as refusal:
            list(generate(request))
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        list(generate(request, metadata=list(KEY.items())))

        side = server.wait_for_log(r"metrics on (\S+)/metrics")[1]
        assert server.get(f"{side}/health").status_code == 200
        assert server.get(f"{side}/metrics").status_code == 401
        assert server.post(f"{side}/generate", headers=KEY).status_code == 404
        metrics = server.get(f"{side}/metrics", headers=KEY).text
        assert re.search(r"^treadle:generation_tokens_total\S* 50\.0$", metrics, re.MULTILINE)

        stream = generate(request, metadata=list(KEY.items()))
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].complete.completion_tokens == 50
        assert server.wait_for_exit() == 0
        assert "Traceback" not in server.log()


def test_a_drain_refuses_new_calls_and_a_second_signal_ends_open_ones(tiny_model):
    flags = ("--grpc-mode", "--threads", 1, "--enable-trace", "--otlp-traces-endpoint")
    more = ("--speculative-algorithm", "NGRAM", "--drain-timeout", 600, "--step-seconds", 0.1)

    def request(tokens):
        params = pb.SamplingParams(max_new_tokens=tokens, logit_bias={"9": 100})
        prompt = pb.TokenizedInput(input_ids=[9] * 20)
        return pb.GenerateRequest(tokenized=prompt, sampling_params=params, stream=True)

    with (
        receiving_grpc() as receiver,
        serve(tiny_model, *flags, receiver.endpoint, *more, program=RIGGED) as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as line,
    ):
        generate, check = stubs.SglangSchedulerStub(line).Generate, HealthStub(line).Check
        *_, last = generate(request(10), metadata=list(traceparent(1).items()))
        assert last.complete.spec_accepted_tokens == last.complete.spec_draft_tokens > 0

        endless = generate(request(8000), metadata=list(traceparent(2).items()))
        next(endless)
        server.process.terminate()
        wait_until(lambda: check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING)
        with pytest.raises(grpc.RpcError) as refusal:
            list(generate(request(1)))
        assert not endless.done()
        server.process.terminate()
        with pytest.raises(grpc.RpcError) as ending:
            list(endless)
        for error in (refusal.value, ending.value):
            assert error.code() == grpc.StatusCode.UNAVAILABLE and "shut" in error.details()
        assert server.wait_for_exit() == 0
    assert assert_whole_trace(receiver.spans, 1)["gen_ai.usage.output_tokens"].int_value == 10
    assert any(span.trace_id == (2).to_bytes(16) for span in receiver.spans)


def test_a_client_that_stops_reading_is_dropped_and_its_request_ends(tmp_path):
    model = write_tiny_model(tmp_path, max_position_embeddings=2**18)
    endless = pb.GenerateRequest(
        tokenized=pb.TokenizedInput(input_ids=[9]),
        sampling_params=pb.SamplingParams(ignore_eos=True),
        stream=True,
        return_logprob=True,
        top_logprobs_num=100,
    )
    # Left to itself, the client's library would read megabytes ahead.
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with (
        serve(model, "--grpc-mode", "--threads", 1, program=IMPATIENT) as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}", options) as line,
    ):
        stub = stubs.SglangSchedulerStub(line)
        stream = stub.Generate(endless)
        next(stream)
        wait_until(lambda: not stub.GetLoads(pb.GetLoadsRequest()).aggregate.total_reqs)
        with pytest.raises(grpc.RpcError, match="none of the reply was read for 2 s") as ending:
            list(stream)
        assert ending.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert "Traceback" not in server.log()
