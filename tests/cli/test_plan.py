import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.planner.shapes import RECURRENT, write_shape
from tests.servers import ROOT
from treadle.cli.main import main


@pytest.fixture
def qwen(tmp_path):
    return str(write_shape(tmp_path))


@pytest.mark.parametrize(
    ("flags", "requests"),
    [([], 2925), (["--max_tokens", "128"], 128), (["--num-prompts=3", "--tp=2"], 4)],
)
def test_json_for_another_machine(qwen, capsys, flags, requests):
    assert main(["plan", qwen, "--kv-cache-gb", "20", "--memory-gb", "64", "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["max_running_requests"] == requests <= plan["max_tokens"]
    assert (plan["max_total_tokens"], plan["context_length"]) == (748976, 131072)
    assert plan["memory"]["available"] == 64 * 2**30


def test_the_table_shows_each_limit_what_set_it_and_the_memory(qwen, capsys):
    assert main(["plan", qwen, "--memory_gb", "4", "--max-tokens", "64", "--threads", "3"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "max_running_requests 64 the token budget" in lines
    assert "max_tokens 64 --max-tokens" in lines
    assert "threads 3 --threads" in lines
    assert "weights 2.88 GiB bfloat16" in lines
    assert any(line.startswith("note: context_length is") for line in lines)


@pytest.mark.parametrize(
    ("flags", "status", "named"),
    [
        ("--memory-gb 16", 0, ["int8", "int4"]),
        ("--memory-gb 16 --quantization int8", 0, ["int4"]),
        ("--memory-gb 16 --context-length 32768", 2, ["int8"]),
        ("--memory-gb 30", 0, ["int8"]),
        ("--memory-gb 7", 2, ["int4"]),
        ("--memory-gb 4", 2, []),
    ],
)
def test_the_quantizations_that_fit_are_named(tmp_path, capsys, flags, status, named):
    published = json.loads((ROOT / "tests/models/published.json").read_text())
    llama = write_shape(tmp_path, published["meta-llama/Llama-3.1-8B"]["config"])
    command = ["plan", str(llama), *flags.split()]
    assert main(command) == status
    printed = "".join(capsys.readouterr())
    advice = dict(re.findall(r"--quantization (int.) fits with a context of (\d+)", printed))
    assert list(advice) == named and ("no --quantization fits" in printed) == (not named)
    for name, context in advice.items():
        assert main([*command, "--quantization", name, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["context_length"] == int(context)


def test_the_table_shows_the_state_slots_and_each_rank(tmp_path, capsys):
    flags = [
        "--memory-gb",
        "16",
        "--pp",
        "2",
        "--max-state-slots",
        "9",
        "--max-total-tokens",
        "4096",
    ]
    assert main(["plan", str(write_shape(tmp_path, RECURRENT)), *flags]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "max_state_slots 9 --max-state-slots" in lines
    assert "max_running_requests 3 the state slots, at 3 each" in lines
    assert "state slots 173.4 MiB 19.3 MiB each" in lines
    assert "node pp_rank tp_rank layers weights caches" in lines
    assert "0 1 0 12 959.6 MiB 110.7 MiB" in lines


@pytest.mark.parametrize("changes", [{}, {"hidden_size": None}, {"num_key_value_heads": 5}])
def test_an_unknown_architecture_is_the_first_error(tmp_path, capsys, changes):
    write_shape(tmp_path, architectures=["OtherForCausalLM"], model_type="other", **changes)
    assert main(["plan", str(tmp_path), "--memory-gb", "1", "--tp", "99"]) == 1
    printed = capsys.readouterr()
    assert not printed.out and "OtherForCausalLM is not supported; Treadle runs" in printed.err


@pytest.mark.parametrize("command", [["plan"], ["serve", "--port", "0"], ["generate", "Hello"]])
def test_a_budget_below_the_ranks_exits_with_2_and_one_line(qwen, command):
    name, *rest = command
    program = "import sys; from treadle.cli.main import main; sys.exit(main())"
    words = [sys.executable, "-c", program, name, qwen, *rest, "--max-tokens", "1", "--tp", "2"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert "--max-tokens 1" in line and "--tp 2" in line and "raise --max-tokens to 2" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory-gb", "0"], "--memory-gb: must be a number above 0"),
        (["--memory-gb", "nan"], "--memory-gb: must be a number above 0"),
        (["--num-prompts", "-1"], "--num-prompts: must be an integer above 0"),
        (["--kv-cache-gb", "1e6"], "--memory-gb plans for another machine"),
    ],
)
def test_bad_flags(qwen, capsys, flags, message):
    assert main(["plan", qwen, *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_without_a_model_exits_with_1(tmp_path, capsys):
    assert main(["plan", str(tmp_path)]) == 1
    assert "has no config.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "a prompt in place of the model " * 10], "File name too long"),
        (["plan", "some/model", "--revision", "a" * 300], "File name too long"),
        (["plan", "~nobody-here/model"], "neither a folder nor a hub id"),
        (["plan", "m", "--config", "~nobody-here/c.yaml"], "No such file"),
        (["generate", "m", "Hi", "--output", "~nobody-here/out"], "cannot write"),
    ],
)
def test_a_path_that_cannot_be_looked_up_gets_one_line(
    tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--some--model" / "refs").mkdir(parents=True)
    assert main(words) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("theta", [float("nan"), float("inf"), "1e4", 0])
def test_a_rope_setting_that_is_no_number_is_refused_before_loading(qwen, capsys, theta):
    path = Path(qwen, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_theta": theta}))
    assert main(["plan", qwen, "--memory-gb", "64"]) == 1
    assert "rope_theta in config.json must be" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--chat-template", "no-such.jinja"], "cannot read --chat-template no-such.jinja"),
        (["--enable-trace", "--otlp-traces-endpoint", "a:b"], "--otlp-traces-endpoint takes"),
        (["--revision", "main"], "--revision needs a hub id"),
    ],
)
def test_what_serving_would_refuse_is_refused(tiny_model, capsys, flags, words):
    assert main(["plan", str(tiny_model), *flags]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hf.co/maker/model-GGUF:Q4_K_M"], "try maker/model-GGUF:Q4_K_M"),
        (["https://huggingface.co/maker/model"], "try maker/model"),
        (["-hf", "maker/model:Q4_0"], "name the model as REPO:QUANT"),
        (["m", "--quantization", "awq"], "already quantized needs no flag"),
        (["m", "--load-format", "gguf"], "drop the flag"),
        (["m", "--lora-modules", '{"name": "a", "path": "b"}'], "write each as NAME=PATH"),
        (["m", "--max-loras", "1"], "--max-loaded-loras limits them"),
        (["pointer.gguf"], "run `git lfs pull`"),
    ],
)
def test_what_other_engines_take_is_answered_with_what_works(
    tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    assert main(["plan", *words]) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
