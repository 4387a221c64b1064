"""gRPC goes through the same launcher, hooks, warm-up, key, metrics and drain as HTTP."""

import re

import grpc
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as stubs

from tests.servers import RIGGED, serve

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
