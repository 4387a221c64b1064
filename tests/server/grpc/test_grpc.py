"""`--grpc-mode`, driven by the published stubs."""

import hashlib
import io
import json
import re
import zipfile

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.server.native.helpers import generate, greedy
from tests.servers import NO_DRAFTS, peak_mib, serve, wait_until
from tests.tiny_model import write_tiny_model
from treadle.text.tokenizer import Tokenizer

KEY, ADMIN = [("authorization", "Bearer user-key")], [("authorization", "Bearer admin-key")]
SERVICE = "sglang.grpc.scheduler.SglangScheduler"
PROMPT = list(range(300, 310))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has the weights of `tiny_server`, and a context that no request fills by itself."""
    model = write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2**18)
    flags = "--grpc-mode --tokenizer-worker-num 2 --threads 1 --enable-metrics"
    keys = "--api-key user-key --admin-api-key admin-key"
    with (
        serve(model, *flags.split(), *keys.split(), *NO_DRAFTS) as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as line,
    ):
        server.model, server.channel, server.stub = model, line, SglangSchedulerStub(line)
        yield server


def call(server, params=None, prompt=PROMPT, **fields):
    request = pb.GenerateRequest(
        **{"request_id": "r"} | fields,
        tokenized=pb.TokenizedInput(input_ids=prompt),
        sampling_params=pb.SamplingParams(**params or {"max_new_tokens": 8}),
    )
    return server.stub.Generate(request, metadata=KEY)


def failure(action):
    with pytest.raises(grpc.RpcError) as caught:
        list(action())
    return caught.value.code().name, caught.value.details()


def running(server):
    return server.stub.GetLoads(pb.GetLoadsRequest(), metadata=KEY).aggregate.total_reqs


def test_tokens_and_logprobs_equal_those_over_http(server, tiny_server):
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    expected = generate(tiny_server, greedy(8), input_ids=PROMPT, **asked)
    meta = expected["meta_info"]
    [plain] = call(server, **asked)
    *chunks, last = call(server, stream=True, **asked)
    complete = plain.complete
    assert plain == last and plain.request_id == "r"
    assert (complete.finish_reason, complete.prompt_tokens) == ("length", len(PROMPT))
    assert [i for c in chunks for i in c.chunk.token_ids] == expected["output_ids"]
    assert list(complete.output_ids) == expected["output_ids"]
    assert chunks[-1].chunk.completion_tokens == complete.completion_tokens == 8
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    assert [x for c in chunks for x in c.chunk.output_logprobs.token_logprobs] == logprobs
    assert [row.values[0] for row in complete.output_logprobs.top_logprobs] == logprobs
    assert chunks[0].chunk.input_logprobs == complete.input_logprobs
    assert [
        entry.value if entry.HasField("value") else None
        for entry in complete.input_logprobs.token_logprobs
    ] == [entry[0] for entry in meta["input_token_logprobs"]]


def test_stops_grammars_and_n(server):
    [reply] = call(server, {"max_new_tokens": 8, "logit_bias": {"2": 100}})
    assert (reply.complete.finish_reason, reply.complete.matched_token_id) == ("stop", 2)
    replies = [r.complete for r in call(server, {"regex": "[0-9]{3}", "n": 2, "temperature": 1})]
    assert sorted(reply.index for reply in replies) == [0, 1]
    assert re.fullmatch("[0-9]{3}", Tokenizer(server.model).decode(list(replies[0].output_ids)))
    [reply] = call(server, {"regex": "[0-9]-[0-9]{9}", "stop": ["-"]})
    assert (reply.complete.matched_stop_str, reply.complete.completion_tokens) == ("-", 2)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("input_ids", {"prompt": [49152]}),
        ("input_ids", {"prompt": []}),
        ("temperature", {"params": {"temperature": float("nan")}}),
        ("ebnf_grammar", {"params": {"ebnf_grammar": "root ::= missing"}}),
        ("lora_id", {"lora_id": "a"}),
    ],
)
def test_a_bad_request_is_an_invalid_argument(server, name, fields):
    code, details = failure(lambda: call(server, **fields))
    assert code == "INVALID_ARGUMENT" and name in details


@pytest.mark.parametrize("streams", [False, True])
def test_a_cancelled_call_stops_and_an_aborted_one_completes(server, streams):
    dropped = call(server, {"ignore_eos": True, "n": 2}, stream=streams)
    aborted = call(server, {"ignore_eos": True}, stream=streams, request_id="x")
    wait_until(lambda: running(server) == 3)
    dropped.cancel()
    wait_until(lambda: running(server) == 1)
    assert not server.stub.FlushCache(common_pb2.FlushCacheRequest(), metadata=ADMIN).success
    assert server.stub.Abort(pb.AbortRequest(request_id="x"), metadata=ADMIN).success
    assert list(aborted)[-1].complete.finish_reason == "abort"
    assert server.stub.FlushCache(common_pb2.FlushCacheRequest(), metadata=ADMIN).success
    assert "Traceback" not in server.log()


def test_every_method_but_health_needs_its_key(server):
    def status(method, metadata):
        send = server.channel.unary_stream(f"/{SERVICE}/{method}")
        return failure(lambda: send(b"", metadata=metadata))[0]

    for method in pb.DESCRIPTOR.services_by_name["SglangScheduler"].methods_by_name:
        if method != "HealthCheck":
            assert status(method, []) == "UNAUTHENTICATED", method
    assert status("Abort", KEY) == status("FlushCache", KEY) == "UNAUTHENTICATED"
    assert status("Embed", KEY) == status("SubscribeKvEvents", KEY) == "UNIMPLEMENTED"
    assert server.stub.HealthCheck(pb.HealthCheckRequest()).healthy


def test_standard_health_and_reflection(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    expected = health_pb2.HealthCheckResponse(status="SERVING")
    assert health.Check(health_pb2.HealthCheckRequest()) == expected
    assert health.List(health_pb2.HealthListRequest()).statuses[SERVICE] == expected
    watch = health.Watch(health_pb2.HealthCheckRequest(service=SERVICE))
    assert next(watch) == expected
    watch.cancel()
    assert (
        failure(lambda: health.Check(health_pb2.HealthCheckRequest(service="x")))[0] == "NOT_FOUND"
    )
    reflect = reflection_pb2_grpc.ServerReflectionStub(server.channel).ServerReflectionInfo
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    [answer] = reflect(iter([question]), metadata=KEY)
    assert SERVICE in [service.name for service in answer.list_services_response.service]


def test_info_and_the_tokenizer(server):
    model = server.stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=KEY)
    assert (model.vocab_size, list(model.eos_token_ids), model.bos_token_id) == (49152, [2], 1)
    info = server.stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=KEY)
    assert info.server_args["context_length"] == model.max_context_length
    assert "user-key" not in str(info) and "admin-key" not in str(info)
    chunks = list(server.stub.GetTokenizer(common_pb2.GetTokenizerRequest(), metadata=KEY))
    archive = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(archive).hexdigest()
    assert "model" in json.loads(zipfile.ZipFile(io.BytesIO(archive)).read("tokenizer.json"))


def test_calls_count_in_the_metrics(server):
    url = server.wait_for_log(r"metrics on (\S+/metrics)")[1]

    def generated():
        text = httpx2.get(url, headers=dict(KEY), trust_env=False).text
        found = re.search(r"^treadle:generation_tokens_total\S* (\S+)", text, re.MULTILINE)
        return float(found[1]) if found else 0

    before = generated()
    list(call(server))
    assert generated() == before + 8


def test_refused_requests_are_freed_at_once(server):
    """Else they would pile up outside the body budget, until the next full collection."""
    request = pb.GenerateRequest(tokenized=pb.TokenizedInput(input_ids=[1] * 4_000_000))
    workers = server.process.pid, server.children()["tokenizer worker 1"].pid

    def peak_after(calls):
        for _ in range(calls):
            code, _ = failure(lambda: server.stub.Generate(request, metadata=KEY))
            assert code == "INVALID_ARGUMENT"
        return sum(map(peak_mib, workers))

    before = peak_after(2)
    assert peak_after(8) < before + 100
