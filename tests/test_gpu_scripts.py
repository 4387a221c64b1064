"""The scripts for a GPU host, at tiny sizes on the CPU."""

import re
import sys

import pytest

from benchmarks import gpu, gpu_host, gpu_profile


def test_the_benchmark(capfd):
    assert gpu.main([]) == 2
    assert "sees no GPU" in capfd.readouterr().err
    assert gpu.main(["--device", "cpu", "--tiny", "--requests", "3", "--lengths", "5", "9"]) == 0
    rows = [line.split() for line in capfd.readouterr().out.splitlines()]
    asked = sum(new for _, new in gpu.make_requests(3, [5, 9], 300, seed=0))
    assert [row[:2] for row in rows[1:3]] == [["treadle", str(asked)], ["transformers", str(asked)]]


def test_the_least_bytes_are_the_published_weights_and_the_past_kv():
    one_step = gpu.least_bytes(gpu.QWEN3, [gpu.Request([0] * 9, 1)], "bfloat16")
    assert one_step == pytest.approx(2 * 596_049_920, rel=1e-3)
    two_steps = gpu.least_bytes(gpu.QWEN3, [gpu.Request([0] * 9, 2)], "bfloat16")
    assert two_steps - 2 * one_step == 10 * 112 * 1024


def test_the_profile(capsys):
    assert gpu_profile.main(["--device=cpu", "--tiny", "--requests=2", "--length=3"]) == 0
    reports = capsys.readouterr().out.split("\n== ")[1:]
    steps = [re.match(r".*, (\w+) step of (\d+)", report).groups() for report in reports]
    assert steps == [("decode", "2"), ("mixed", "4")] * 2
    assert all("aten::" in report and "(submit)" in report for report in reports)


def outcomes(capfd, scripts, seconds=None):
    parts = {name: [sys.executable, "-c", script] for name, script in scripts.items()}
    status = gpu_host.run_each(parts, {}, seconds)
    return status, re.findall(r"^\w+ +\d+ s  (.*)", capfd.readouterr().out, re.MULTILINE)


def test_parts_go_on_past_a_failure_and_the_status_tells(capfd):
    assert outcomes(capfd, {"good": ""}) == (0, ["passed"])
    failed = outcomes(capfd, {"bad": "raise SystemExit(3)", "good": ""})
    assert failed == (1, ["FAILED with status 3", "passed"])


def test_the_summary_comes_at_the_time_limit(capfd):
    parts = {"stuck": "import signal; signal.pause()", "good": ""}
    assert outcomes(capfd, parts, seconds=0.5) == (1, ["out of time", "not run"])


def test_a_folder_without_wheels_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        gpu_host.parse(["run", str(tmp_path)])
    assert "holds no wheels" in capsys.readouterr().err
