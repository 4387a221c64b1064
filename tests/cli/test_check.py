import json
import math

import pytest

from treadle import Engine
from treadle.cli.checks.identity import check_identity
from treadle.cli.checks.passage import PASSAGE
from treadle.cli.checks.perplexity import check_perplexity
from treadle.cli.checks.replies import check_replies
from treadle.cli.main import main

CHAT_CHECKS = ["chat", "tool call", "forced call", "JSON schema"]


def run(capsys, model, *flags):
    status = main(["check", str(model), "--json", *flags])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["passed"] else 1)
    return status, {check["check"]: check for check in report["checks"]}


def verdicts(findings):
    return [finding.verdict for finding in findings]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model, threads=1, context_length=2048) as engine:
        yield engine


def test_a_working_model_passes(real_model, capsys):
    status, checks = run(capsys, real_model)
    assert status == 0 and checks.pop("tool call")["verdict"] in ("ok", "note")
    assert [check["verdict"] for check in checks.values()] == ["ok"] * 7
    assert checks["forced call"]["said"] == 'get_weather({"city": "Paris"})'
    for figures in (checks["perplexity"]["figures"][form] for form in ("text", "reply")):
        bits = math.log2(figures["perplexity"]) * figures["tokens"]
        assert bits / figures["bits_per_byte"] == pytest.approx(len(PASSAGE) - len("The"))


def test_random_weights_fail_but_the_engine_does_not(tiny_model, capsys):
    status, checks = run(capsys, tiny_model, "--threads", "1")
    failed = [name for name, check in checks.items() if check["verdict"] == "failed"]
    assert (status, failed) == (1, ["perplexity", "recall", "chat"])
    assert checks["tool call"]["verdict"] == "note"


def test_what_cannot_be_checked_is_skipped(tiny_model, tmp_path, capsys):
    flags = "--threads 1 --context-length 40 --disable-radix-cache --max-running-requests 1"
    status, checks = run(capsys, tiny_model, *flags.split())
    assert status == 0 and {check["verdict"] for check in checks.values()} == {"skipped"}

    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(tiny_model / name)
    _, checks = run(capsys, tmp_path, "--threads", "1")
    assert all("no chat template" in checks[name]["summary"] for name in CHAT_CHECKS)
    assert list(checks["perplexity"]["figures"]) == ["text"]


def test_the_table_shows_a_models_text_as_text(tiny_model, capsys, monkeypatch):
    reply = {"message": {"content": "\x1b[2J\x9b\nchat ok\r"}, "finish_reason": "stop"}
    monkeypatch.setattr(Engine, "chat", lambda *_, **__: {"choices": [reply]})
    assert main(["check", str(tiny_model), "--threads", "1", "--max-tokens", "64"]) == 1
    out, err = capsys.readouterr()
    assert all(line.isprintable() for line in out.split("\n")) and r"> \x1b[2J\x9b chat ok" in out
    failed = "perplexity, recall, chat, forced call, JSON schema"
    assert err == f"treadle: these checks failed: {failed}\n"


@pytest.mark.parametrize(("backend", "verdict"), [("cpu", "failed"), ("torch", "note")])
@pytest.mark.parametrize("place", [0, 1])
def test_one_changed_bit_is_found(engine, monkeypatch, backend, verdict, place):
    generate = engine.generate

    def nudged(**fields):
        results = generate(**fields)
        meta = results[-1]["meta_info"]
        if (len(results) > 1, len(results) == 1 and meta["cached_tokens"])[place]:
            logprob, *rest = meta["output_token_logprobs"][4]
            meta["output_token_logprobs"][4] = [math.nextafter(logprob, 0), *rest]
        return results

    assert engine.flush_cache().success
    monkeypatch.setattr(engine, "generate", nudged)
    monkeypatch.setattr(engine.server_args, "backend", backend)
    findings = list(check_identity(engine))
    assert findings[place].verdict == verdict and "first at token 5" in findings[place].summary
    assert findings[1 - place].figures == {"identical": True}


@pytest.mark.parametrize(("needed", "verdict"), [(500, "ok"), (5000, "note")])
def test_a_model_that_always_reasons_gets_room(engine, monkeypatch, needed, verdict):
    def chat(messages, max_tokens, reasoning_effort, **fields):
        assert reasoning_effort == "none"
        is_cut = max_tokens < needed
        message = {"reasoning_content": "Hmm", "content": None if is_cut else '{"city": "Paris"}'}
        choice = {"message": message, "finish_reason": "length" if is_cut else "stop"}
        return {"choices": [choice], "usage": {"completion_tokens": min(max_tokens, needed)}}

    monkeypatch.setattr(engine, "chat", chat)
    chat, _, _, schema = verdicts(check_replies(engine))
    assert chat == schema == verdict


def test_logprobs_that_are_not_numbers_fail(engine, monkeypatch):
    def generate(input_ids, **_):
        return {"meta_info": {"input_token_logprobs": [[math.nan, it, None] for it in input_ids]}}

    monkeypatch.setattr(engine, "generate", generate)
    assert verdicts(check_perplexity(engine)) == ["failed", "failed"]


@pytest.mark.parametrize("flag", ["--port=1", "--enable-lora", "--temperature=1"])
def test_a_flag_that_would_do_nothing_is_refused(flag, capsys):
    assert main(["check", "model", flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err
