import itertools
import json
import socket
import statistics
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle.cli.main import main
from treadle.cli.measure import percentiles
from treadle.cli.workloads import WORKLOADS, PromptSource

SMALL = ["--requests", "4", "--streams", "2", "--prompt-tokens", "9", "--output-tokens", "3"]


def event(text, finish=None):
    return f"data:{json.dumps({'choices': [{'text': text, 'finish_reason': finish}]})}\r\n\r\n"


class OtherServer(BaseHTTPRequestHandler):
    """The least that an OpenAI-compatible server does: HTTP/1.0, no /tokenize, no usage."""

    def do_GET(self):
        self.reply(404, "")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/api/v1/completions":
            return self.reply(404, "")
        self.server.seen.append((self.headers["Authorization"], body))
        is_warm_up = body["max_tokens"] == 4
        self.reply(*((200, event("a", "length")) if is_warm_up else self.server.answer))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        for start in range(0, len(text), 7):
            self.wfile.write(text[start : start + 7].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as server:
        server.seen = []
        server.url = f"127.0.0.1:{server.server_port}/api/v1/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bench(capsys, *words):
    status = main(["bench", *words, "--json"])
    out, err = capsys.readouterr()
    return status, json.loads(out)["results"], err


def test_a_real_server_does_the_stated_work_with_a_cold_cache(tiny_server, capsys):
    for _ in range(2):
        status, results, _ = bench(capsys, tiny_server.url, "--workload", "single,prefix")
        single, prefix = results
        assert (status, single["completed"], prefix["completed"]) == (0, 1, 32)
        assert single["cached_tokens"] < 16
        assert prefix["cached_tokens"] == pytest.approx(31 * 768, abs=100)
        assert prefix["prompt_tok_s"] == pytest.approx(800 * prefix["req_s"], rel=0.01)
        assert prefix["output_tok_s"] == pytest.approx(32 * 32 / prefix["seconds"][0], rel=0.02)
        assert 0 < single["first_token_ms"]["median"] <= single["request_ms"]["median"]


def test_the_table_and_a_local_tokenizer(tiny_server, tiny_model, capsys):
    words = ["bench", "--url", f"{tiny_server.url}/v1", "--tokenizer", str(tiny_model), *SMALL]
    assert main([*words, "--repeats", "2"]) == 0
    out = capsys.readouterr().out
    assert "first token, ms" in out and "p99" in out
    assert out.splitlines()[-1].split()[:2] == ["batch", "8/8"]


def test_a_server_without_extras_gets_text(other, capsys):
    other.answer = (
        200,
        ": hi\n\n" + event("a") + event("b") + event("c", "length") + "data: [DONE]\n",
    )
    status, (result,), err = bench(capsys, other.url, *SMALL, "--api_key", "k", "--model", "m")
    assert (status, result["completed"], result["ended_early"]) == (0, 4, 0)
    assert "lengths are in words" in err
    key, body = other.seen[-1]
    assert (key, body["model"], len(body["prompt"].split())) == ("Bearer k", "m", 9)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((503, "too\nbusy"), "HTTP 503: too busy"),
        ((200, event("a")), "finish_reason"),
        ((200, event("a") + 'data: {"error": "died"}\n\n'), "died"),
        ((200, "data: <html>\n\n"), "not an OpenAI completion stream"),
    ],
)
def test_failures_are_counted_and_earn_no_speed(other, capsys, answer, reason):
    other.answer = answer
    status, (result,), err = bench(capsys, other.url, "--text", *SMALL)
    assert (status, result["failed"], result["output_tok_s"]) == (1, 4, 0)
    assert reason in result["first_error"] and reason in err


def test_a_rate_spreads_the_arrivals_and_short_replies_are_noted(other, capsys):
    other.answer = 200, event("a", "stop")
    status, (result,), err = bench(
        capsys, other.url, "--rate", "100", "--requests", "40", "--seed=1"
    )
    assert (status, result["streams"], result["ended_early"]) == (0, 40, 40)
    assert result["seconds"][0] > 0.2  # the arrivals alone take about 0.4
    assert "40 requests ended before 64 tokens" in err


@pytest.mark.parametrize(
    ("listens", "message"), [(False, "cannot connect"), (True, "no full reply")]
)
def test_a_server_that_does_not_answer(capsys, listens, message):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        timeout = "0.1" if listens else "30"
        assert main(["bench", f"127.0.0.1:{ours.getsockname()[1]}", "--timeout", timeout]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "flags"),
    [("{}", ["--workload", "fast"]), ("{}", ["--rate", "0"]), ("ftp://{}", []), ("u:p@{}", [])],
)
def test_bad_flags_exit_with_2_before_any_request(other, capsys, url, flags):
    assert main(["bench", url.format(other.url), *flags]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert other.seen == []


def test_arrivals_are_a_poisson_process():
    times = PromptSource(None, seed=0).arrivals(replace(WORKLOADS["batch"], requests=5000, rate=4))
    gaps = [after - before for before, after in itertools.pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.05)


def test_prompts_share_their_prefix_and_nothing_else():
    source = PromptSource(range(5000), seed=0)
    first, second = (source.prompts(WORKLOADS["prefix"]) for _ in range(2))
    assert {len(prompt) for prompt in first} == {800}
    assert len({tuple(prompt[:768]) for prompt in first + second}) == 2
    assert len({tuple(prompt[768:771]) for prompt in first}) == 32
    assert PromptSource(range(5000), seed=0).prompts(WORKLOADS["prefix"]) == first


def test_percentiles():
    assert percentiles([n / 1000 for n in range(200, 0, -1)]) == {"median": 100.5, "p99": 198}
    assert percentiles([]) is None
