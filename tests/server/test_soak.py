import json

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from benchmarks.soak import grpc_client, run
from benchmarks.soak.traffic import Case, essence


def test_a_short_soak_finds_nothing(tiny_model, capsys):
    # So short a run is still filling its caches, so only a gross leak shows.
    flags = ["--seconds=6", "--cases=15", "--pause=0.05", "--growth=20", f"--model={tiny_model}"]
    status = run.main(flags)
    reports = json.loads(capsys.readouterr().out)
    assert {name: report["problems"] for name, report in reports.items()} == {
        "HTTP": [],
        "gRPC": [],
    }
    assert status == 0
    for report in reports.values():
        assert report["counts"]["replies ended"] >= report["counts"]["replies admitted"] > 0


@pytest.mark.parametrize("endings", [[None], ["stop", "stop"], ["stop", None]])
def test_the_soak_notices_a_reply_that_does_not_end_just_once(endings):
    choices = [{"index": 0, "text": "a", "logprobs": None, "finish_reason": e} for e in endings]
    raw = f"data: {json.dumps({'choices': choices})}\n\ndata: [DONE]\n\n".encode()
    with pytest.raises(ValueError, match="end"):
        essence(Case("/v1/completions", {}), raw, is_stream=True)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (["chunk"], "these ended"),
        (["chunk", "complete", "complete"], "after its end"),
        (["chunk", "chunk", "complete"], "differ"),
    ],
)
def test_the_soak_notices_a_grpc_stream_that_does_not_add_up(parts, words):
    fields = {"chunk": {"token_ids": [5]}, "complete": {"output_ids": [5]}}
    responses = [pb.GenerateResponse(**{part: fields[part]}) for part in parts]
    with pytest.raises(ValueError, match=words):
        grpc_client.essence(Case("Generate", {}), responses, is_stream=True)
