"""The examples, run as a user runs them."""

import json
import re
import subprocess
import sys

import pytest

from tests.servers import ROOT, OpenStream, Server, generate_body, serve


def example(name):
    return (ROOT / "examples" / f"{name}.py",)


def test_fair_share_serves_tenants_by_weight_and_not_by_arrival(tiny_model):
    flags = ("--tenant-weights", '{"paid": 3}', "--max-running-requests", 1)
    with serve(tiny_model, *flags, program=example("fair_share")) as server:
        # All arrive at the same moment, so their latencies give the order of service.
        tenants = ["free"] * 6 + ["paid"] * 6
        body = generate_body(text=["Hi"] * 12, cache_salt=tenants)
        results = server.post("/generate", body).json()
    latencies = [result["meta_info"]["e2e_latency"] for result in results]
    order = [tenant for _, tenant in sorted(zip(latencies, tenants, strict=True))]
    assert order[:8].count("paid") == 6
    assert order[:4].count("free") == 1


def test_fair_share_checks_its_flag(tiny_model):
    flags = ("--tenant-weights", '{"paid": 0}')
    with Server(tiny_model, *flags, program=example("fair_share")) as server:
        assert server.wait_for_exit() == 2
        assert server.log() == "error: --tenant-weights must all be above 0\n"


def test_screening_covers_every_api_and_every_worker(tiny_model):
    def statuses(text):
        chat = {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 1}
        ids = server.post("/tokenize", {"prompt": text}).json()["tokens"]
        calls = (
            ("/generate", generate_body(text=text)),
            ("/v1/completions", {"prompt": ids, "stream": True}),
            ("/v1/chat/completions", chat),
            ("/v1/messages", chat),
            ("/v1/responses", {"input": text, "max_output_tokens": 16}),
        )
        return {server.request_afresh("POST", *call).status_code for call in calls * 3}

    flags = ("--tokenizer-worker-num", 2)
    with serve(tiny_model, *flags, program=example("screen_prompts")) as server:
        assert statuses("What is a private key?") == {200}
        assert statuses("Is -----BEGIN RSA PRIVATE KEY----- safe to share?") == {400}


def test_redaction_hides_an_address_that_spans_tokens(tiny_model):
    body = {"text": "Hi", "sampling_params": {"regex": r"Write to ada\.l@example\.org today"}}
    with serve(tiny_model, program=example("redact_output")) as server:
        assert server.post("/generate", body).json()["text"] == "Write to [address] today"
        events = server.post("/generate", body | {"stream": True}).text.split("\n\n")[:-2]
    texts = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert texts[-1] == "Write to [address] today"
    assert all(texts[-1].startswith(text) for text in texts)


def test_tenants_have_a_key_a_quota_and_a_cap_across_workers(tiny_model, tmp_path):
    def ask(method, path, key, body=None):
        return server.request_afresh(method, path, body, {"authorization": f"Bearer {key}"})

    tenants = {"acme": {"key": "a-key", "tokens": 100}, "zeta": {"key": "z-key", "tokens": 100}}
    flags = ("--tenants", json.dumps(tenants), "--ledger", tmp_path / "db", "--open-per-tenant", 1)
    flags += ("--admin-api-key", "boss", "--tokenizer-worker-num", 2, "--enable-metrics")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
    with serve(tiny_model, *flags, program=example("tenants")) as server:
        assert ask("GET", "/v1/models", "guess").status_code == 401
        assert ask("POST", "/generate", "boss", generate_body()).status_code == 401
        assert ask("GET", "/metrics", "a-key").status_code == 403
        assert ask("DELETE", "/usage/acme", "a-key").status_code == 401
        assert server.get("/health").status_code == 200

        used = 0
        while used < 100:
            used += ask("POST", "/v1/chat/completions", "a-key", chat).json()["usage"][
                "total_tokens"
            ]
        refusal = ask("POST", "/v1/chat/completions", "a-key", chat)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "insufficient_quota")
        usage = {"by_user": {"": used}, "tokens_left": 100 - used}
        assert ask("GET", "/v1/usage", "a-key").json() == usage

        ask("POST", "/pause_generation", "boss")
        waiting = OpenStream(server, 1, {"x-api-key": "z-key"})
        assert ask("POST", "/generate", "z-key", generate_body()).status_code == 429
        info = ask("GET", "/server_info", "boss")
        assert info.json()["live_values"] == [
            {"name": "billed_tokens_total", "value": used, "labels": {"tenant": "acme"}},
            {"name": "open_requests", "value": 0, "labels": {"tenant": "acme"}},
            {"name": "open_requests", "value": 1, "labels": {"tenant": "zeta"}},
        ]
        assert f'tenant="acme"}} {used}.0' in ask("GET", "/metrics", "boss").text
        ask("POST", "/continue_generation", "boss")
        assert waiting.last_event()["output_ids"]

        ask("DELETE", "/usage/acme", "boss")
        assert ask("POST", "/v1/chat/completions", "a-key", chat).status_code == 200
        assert not re.search("a-key|z-key|Traceback", info.text + server.log())


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("script", python_blocks("engine.md"), ids=["generate", "chat"])
def test_the_scripts_in_the_engine_page_run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Paris" in done.stdout


def test_the_scripts_in_the_customizing_page_run(tiny_model):
    server_script, engine_class, routes_script = python_blocks("customizing.md")
    with serve(tiny_model, "--longest-prompt", 5, program=("-c", server_script)) as server:
        assert "too long" in server.post("/generate", generate_body(text="word " * 9)).text
    with serve(tiny_model, program=("-c", routes_script)) as server:
        assert server.get("/verdict?claim=Hi").json()["verdict"] in ("true", "false")
        counted = {"name": "verdicts_total", "value": 1, "labels": {}}
        assert server.get("/server_info").json()["live_values"] == [counted]
    names = {"__name__": "__main__"}
    exec(server_script.rpartition("treadle.launch_server")[0] + engine_class, names)
    with names["StrictEngine"](tiny_model, longest_prompt=5) as engine:
        assert engine.generate("word", {"max_new_tokens": 1})["output_ids"]
        with pytest.raises(ValueError, match="too long"):
            engine.generate("word " * 9)
