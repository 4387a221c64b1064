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
from treadle.cli.prompt_files import iter_jobs
from treadle.cli.result_file import ResultFile

TREADLE = [sys.executable, "-c", "import sys; from treadle.cli.main import main; sys.exit(main())"]
GREEDY = ["--temperature", "0", "--threads", "1"]
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]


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
        {"prompt": "Hello", "max_completion_tokens": "many"},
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
    causes = {2: "JSON", 3: "input_ids", 5: "too long", 6: "completion", 7: "role", 8: "string"}
    for result in results[1:7]:
        assert causes[result["line"]] in result["error"]
        assert f"line {result['line']}: {result['error']}" in err
    assert f"{target}.1 keeps the earlier results" in err
    assert (tmp_path / "out.jsonl.1").read_text() == "older results\n"
    assert "6 of 9 prompts failed" in err and "only copied to the results: 'label'" in err
    first, *_, chat, _, last = results
    assert (first["input"]["id"], len(first["output_ids"])) == (7, 40)
    assert last["output_ids"] == first["output_ids"][:2]
    body = {"messages": messages, "temperature": 0, "max_tokens": 5}
    served = tiny_server.post("/v1/chat/completions", body).json()
    assert chat["text"] == served["choices"][0]["message"]["content"].removeprefix(" ")
    assert chat["meta_info"]["prompt_tokens"] == served["usage"]["prompt_tokens"]


def batch_line(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def test_lines_act_as_over_http_with_the_flags_as_defaults(
    tiny_model, tiny_server, tmp_path, capsys
):
    def schema(value):
        return {"name": "it", "schema": {"const": value}}

    own_format = {"response_format": {"type": "json_schema", "json_schema": schema([2])}}
    free = {"response_format": {"type": "text"}, "max_completion_tokens": 3}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"const": {"a": 1}}}}
    forced = {"messages": HI, "tools": [tool], "tool_choice": tool}
    own_system = [{"role": "developer", "content": "Mine."}, *HI]
    source = write_lines(
        tmp_path / "in.jsonl",
        '{"prompt": "Hi", "id": 1e999, "x": [NaN], "priority": "high", "suffix": "s"}',
        {"input_ids": [5], "logprobs": 3, **own_format},
        {"prompt": "Hi", **free},
        {"messages": own_system, **free},
        forced,
        batch_line("chat", CHAT, messages=HI, stream=True, colour=1, **free),
        batch_line("text", "/v1/completions", prompt="Hi", **free),
        batch_line("refused", CHAT, messages=HI, temperature=-1),
        batch_line("elsewhere", "/v1/embeddings", input="Hi"),
        batch_line("chat", CHAT, messages=HI),
        '{"custom_id": "torn',
    )
    (tmp_path / "schema.json").write_text(json.dumps(schema([1])), encoding="utf-16")
    flags = ["--system", "Be brief.", "--json-schema", str(tmp_path / "schema.json"), *GREEDY]
    assert main(["generate", str(tiny_model), "--input", source, *flags]) == 1
    out, err = capsys.readouterr()
    results = [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]
    first, ids, briefed, own, call, chat, text, refused, elsewhere, twice, torn = results

    def served(url, **body):
        return tiny_server.post(url, {"temperature": 0} | body)

    assert (json.loads(first["text"]), json.loads(ids["text"])) == ([1], [2])
    assert (first["input"]["id"], first["input"]["x"]) == ("1e999", [None])
    assert ids["meta_info"]["output_top_logprobs"]
    assert "copied to the results: 'priority', 'suffix', 'x'" in err and "ignored: 'colour'" in err
    system = {"role": "system", "content": "Be brief."}
    for result, messages in ((own, own_system), (briefed, [system, *HI])):
        expected = served(CHAT, messages=messages, **free).json()
        assert result["message"] == expected["choices"][0]["message"]
        assert result["meta_info"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    assert json.loads(call["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}

    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == (
        "chat",
        None,
        200,
    )
    assert chat["response"]["body"]["choices"] == expected["choices"]
    assert chat["response"]["body"]["object"] == "chat.completion"
    expected = served("/v1/completions", prompt="Hi", **free).json()
    assert text["response"]["body"]["choices"] == expected["choices"]
    assert refused["response"]["status_code"] == 400
    assert refused["response"]["body"] == served(CHAT, messages=HI, temperature=-1).json()
    for result, cause in ((elsewhere, "url must be"), (twice, "of line 6"), (torn, "valid JSON")):
        assert cause in result["error"]["message"]
    assert (torn["custom_id"], torn["response"]) == (None, None)


def test_resume_runs_only_what_is_missing(tiny_model, tmp_path, capsys):
    def request(name, prompt):
        return batch_line(name, "/v1/completions", prompt=prompt)

    target = tmp_path / "out.jsonl"
    flags = ["--output", str(target), "--resume", "--max-new-tokens", "2", *GREEDY]
    command = ["generate", str(tiny_model), "--input", str(tmp_path / "in.jsonl"), *flags]
    kept, twice, several = {"prompt": "é\ud83d", "id": 1}, {"prompt": "b"}, {"prompt": "c", "n": 3}
    lines = [kept, twice, {"prompt": "gone"}, request("same", "d"), request("edited", "e"), several]
    write_lines(tmp_path / "in.jsonl", *lines)
    assert main(command) == 0
    before = read_results(target)
    target.write_bytes(torn := target.read_bytes()[:-30])  # as `kill -9` may leave it

    lines = [several, twice, request("edited", "f"), twice, request("same", "d"), kept]
    write_lines(tmp_path / "in.jsonl", *lines)
    assert main(command) == 0
    assert "3 of 6 prompts are done" in capsys.readouterr().err
    after = read_results(target)
    order = [result.get("line") or result["custom_id"] for result in after]
    assert order == [1, 1, 1, 2, "edited", 4, "same", 6]
    assert [after[3], after[6], after[7]] == [before[1], before[3], before[0] | {"line": 6}]
    assert after[0]["meta_info"]["id"] != before[5]["meta_info"]["id"]
    assert after[4]["id"] != before[4]["id"] and after[5] != after[3] | {"line": 4}
    assert (tmp_path / "out.jsonl.1").read_bytes() == torn

    command[1] = "no/model"  # none is needed now
    assert main(command) == 0 and read_results(target) == after
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "out.jsonl.1"}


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
            assert main(["generate", str(tiny_model), *map(str, flags), "--resume"]) == 2  # locked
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
    with ResultFile(str(target)) as results:
        finished, others = results.finished(list(iter_jobs(source)))
    assert (list(finished), others) == ([1], 0)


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
        ("--input in.csv --output no/where", "in.csv is not read as a table"),
        ("--input missing.txt", "cannot read missing.txt"),
        ("--input in.txt --output ./in.txt", "would overwrite the input"),
        ("hi --output no/where", "cannot write no/where"),
        ("hi --resume", "--resume needs a file"),
        ("hi --json-schema in.txt", "in.txt is not valid JSON"),
        ('hi --output in.txt --json-schema {"type":"integr"}', "--json-schema"),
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
    (tmp_path / "in.csv").write_text("id,prompt\n")
    (tmp_path / "empty.txt").write_text("\n")
    assert main(["generate", str(tiny_model), *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "in.txt").read_text() == "hi\n"
