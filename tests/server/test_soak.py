import json

import pytest

from benchmarks import soak
from benchmarks.soak_traffic import Case, essence


def test_a_short_soak_finds_nothing(tiny_model, capsys):
    # So short a run is still filling its caches, so only a gross leak shows.
    flags = ["--seconds=6", "--cases=15", "--pause=0.05", "--growth=20", f"--model={tiny_model}"]
    status = soak.main(flags)
    report = json.loads(capsys.readouterr().out)
    assert (report["problems"], status) == ([], 0)
    assert report["counts"]["replies ended"] >= report["counts"]["replies admitted"] > 0


@pytest.mark.parametrize("endings", [[None], ["stop", "stop"], ["stop", None]])
def test_the_soak_notices_a_reply_that_does_not_end_just_once(endings):
    choices = [{"index": 0, "text": "a", "logprobs": None, "finish_reason": e} for e in endings]
    raw = f"data: {json.dumps({'choices': choices})}\n\ndata: [DONE]\n\n".encode()
    with pytest.raises(ValueError, match="end"):
        essence(Case("/v1/completions", {}), raw, is_stream=True)
