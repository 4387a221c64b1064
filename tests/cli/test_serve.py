import json

import pytest

from tests.servers import PATIENCE, Server, serve
from treadle.backends.cpu.kernels import has_int16_products
from treadle.cli.main import main

LIMITS = ("max_running_requests", "max_tokens", "max_total_tokens", "context_length")


@pytest.mark.parametrize("quantization", ["null", "int4"])
def test_a_server_gets_what_was_planned(real_model, tmp_path, capsys, quantization):
    has_scales = quantization == "int4" and has_int16_products()
    tokens = 448 if has_scales else 464
    config = tmp_path / "flags.yaml"
    config.write_text(f"max_tokens: 5\nkv-cache-gb: 0.01\nquantization: {quantization}\n")
    assert main(["plan", real_model, "--config", str(config), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    with serve(real_model, "--config", config) as server:
        info = server.get("/server_info").json()
        planned = [plan[name] for name in LIMITS]
        assert [info[name] for name in LIMITS] == planned == [1, 5, tokens, tokens]
        assert info["weight_bytes"] == pytest.approx(plan["memory"]["weights"], rel=0.05)
        assert plan["notices"][0] in server.log()
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == tokens
        body = {"prompt": [300] * 60, "max_tokens": 3, "ignore_eos": True}
        assert server.post("/v1/completions", body).json()["usage"]["total_tokens"] == 63


def test_a_layout_that_cannot_work_is_refused_in_one_line(tiny_model):
    with Server(tiny_model, "--pp", 3) as server:
        assert server.process.wait(PATIENCE) == 2
        (line,) = server.log().splitlines()
    assert "--pp" in line and "2" in line
