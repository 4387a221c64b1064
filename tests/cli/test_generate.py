import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.servers import PATIENCE, is_gone, wait_until
from treadle.cli.main import main

TREADLE = [sys.executable, "-c", "import sys; from treadle.cli.main import main; sys.exit(main())"]
GREEDY = ["--temperature", "0", "--threads", "1"]


def write_lines(path, *records):
    path.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in records))
    return str(path)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_long_prompt_under_a_budget_of_five_tokens(real_model, capsys):
    prompt = "Paris is a city on the Seine. " * 6 + "The capital of France is"
    flags = ["--max-tokens", "5", "--max_new_tokens", "1", *GREEDY]
    assert main(["generate", "--model", real_model, prompt, *flags]) == 0
    assert capsys.readouterr().out == " Paris\n"


def test_bad_lines_are_named_and_lose_nothing(tiny_model, tiny_server, tmp_path, capsys):
    messages = [{"role": "user", "content": "Hi"}]
    source = write_lines(
        tmp_path / "in.jsonl",
        {"id": 7, "prompt": "Hello", "max_tokens": 40},
        '{"prompt": "cut',
        {"input_ids": [-1]},
        "",
        {"prompt": "word " * 100},
        {"prompt": "Hello", "temperature": "hot"},
        {"messages": [{"role": "pilot"}]},
        {"prompt": ["a", "b"]},
        {"messages": messages, "label": "\ud83d"},
        {"text": "Hello", "sampling_params": {"n": 2, "max_new_tokens": 2}},
    )
    target = tmp_path / "out.jsonl"
    target.write_text("older results\n")
    flags = ["--input", source, "--output", str(target), "--context-length", "64"]
    assert main(["generate", str(tiny_model), *flags, "--max-new-tokens", "5", *GREEDY]) == 1

    results, err = read_results(target), capsys.readouterr().err
    assert [result["line"] for result in results] == [1, 2, 3, 5, 6, 7, 8, 9, 10, 10]
    causes = {2: "JSON", 3: "input_ids", 5: "too long", 6: "temperature", 7: "role", 8: "string"}
    for result in results[1:7]:
        assert causes[result["line"]] in result["error"]
        assert f"line {result['line']}: {result['error']}" in err
    assert "6 of 9 prompts failed" in err and "only copied to the results: 'label'" in err
    first, *_, chat, _, last = results
    assert (first["input"]["id"], len(first["output_ids"])) == (7, 40)
    assert last["output_ids"] == first["output_ids"][:2]
    body = {"messages": messages, "temperature": 0, "max_tokens": 5}
    served = tiny_server.post("/v1/chat/completions", body).json()
    assert chat["text"] == served["choices"][0]["message"]["content"].removeprefix(" ")
    assert chat["meta_info"]["prompt_tokens"] == served["usage"]["prompt_tokens"]


def test_standard_input_with_a_progress_bar_on_an_ascii_terminal(tiny_model):
    ours, theirs = pty.openpty()
    command = [*TREADLE, "generate", tiny_model, "--input", "-", "--chat", "--seed", "1"]
    process = subprocess.Popen(
        [*command, "--max-new-tokens", "4", "--max-tokens", "2", "--threads", "1"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "ascii"},
    )
    os.close(theirs)
    out, _ = process.communicate("a\né\na\n".encode(), timeout=PATIENCE)
    screen = b""
    with suppress(OSError):
        while piece := os.read(ours, 4096):
            screen += piece
    os.close(ours)
    first, second, third = map(json.loads, out.splitlines())
    assert first["text"] == third["text"] and second["input"] == {"prompt": "é"}
    assert first["meta_info"]["prompt_tokens"] > 10  # the template's
    assert b"3/3" in screen and b"max_running_requests is 2, not 3" in screen


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 130), ("death", 1)])
def test_a_run_that_is_cut_short_keeps_what_has_finished(tiny_model, tmp_path, ending, status):
    endless = {
        "prompt": "a",
        "sampling_params": {"max_new_tokens": 10**6, "ignore_eos": True, "n": 64},
    }
    short = {"prompt": "b", "max_new_tokens": 1}
    # The third line ends at once, and its result waits to be written behind the second.
    source = write_lines(tmp_path / "in.jsonl", short, endless, "broken")
    target = tmp_path / "out.jsonl"
    flags = ["--input", source, "--output", target, "--max-running-requests", "100", *GREEDY]
    with subprocess.Popen(
        [*TREADLE, "generate", tiny_model, *flags], stderr=subprocess.PIPE
    ) as run:
        try:
            wait_until(lambda: target.exists() and target.read_text())
            children = psutil.Process(run.pid).children()
            if ending == "ctrl-c":
                run.send_signal(signal.SIGINT)
            else:
                children[0].kill()
            _, err = run.communicate(timeout=PATIENCE)
        finally:
            run.kill()
    assert (run.returncode, b"Traceback" in err) == (status, False)
    assert [result["line"] for result in read_results(target)] == [1, 3]
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk(tiny_model, capsys):
    flags = ["--output", "/dev/full", "--max-new-tokens", "1", *GREEDY]
    assert main(["generate", str(tiny_model), "Hello", *flags]) == 1
    assert "cannot write the result of line 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give prompts either as arguments"),
        ("hi --input in.txt", "give prompts either as arguments"),
        ("in.txt", "pass it as --input in.txt"),
        ("--input empty.txt", "holds no prompt"),
        ("--input missing.txt", "cannot read missing.txt"),
        ("--input in.txt --output ./in.txt", "would overwrite the input"),
        ("hi --output no/where", "cannot write no/where"),
        ("hi --top-p 2", "--top-p must be a number"),
        ("hi --port 8000", "--port is for `treadle serve`"),
        ("hi --output in.txt --context-length 99999999", "exceeds the model's"),
    ],
)
def test_refusals_come_first_and_spoil_no_file(
    tiny_model, tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("hi\n")
    (tmp_path / "empty.txt").write_text("\n")
    assert main(["generate", str(tiny_model), *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "in.txt").read_text() == "hi\n"
