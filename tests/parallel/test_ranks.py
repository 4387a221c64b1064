"""Four ranks of a tiny model under a custom scheduler, and the models that are hardest to cut."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from tests.parallel.helpers import ENDLESS, PLUGGED, continued, logprobs, scored
from tests.servers import OpenStream, generate_body, serve, wait_until
from tests.tiny_model import CONFIG, random_tensors, write_safetensors, write_tiny_model

PROMPT = list(range(100, 140))


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--tp", 2, "--pp", 2, "--max-total-tokens", 512, "--max-running-requests", 8)
    flags += ("--speculative-algorithm", "NGRAM", "--tokenizer-worker-num", 2)
    with serve(tiny_model, *flags, program=PLUGGED) as server:
        yield server


def test_every_rank_runs_the_custom_scheduler_and_its_idle_check(server):
    assert server.get("/server_info").json()["pid"] == server.children()["scheduler PP1 TP0"].pid
    assert server.post("/generate", generate_body(rid="unwelcome")).status_code == 400
    lines = [f"idle in Ranks(tp_rank={t}, pp_rank={p}, dp_rank=0)" for t in (0, 1) for p in (0, 1)]
    before = [server.log().count(line) for line in lines]
    continued(server, PROMPT)
    wait_until(lambda: all(server.log().count(a) > n for a, n in zip(lines, before, strict=True)))


def test_a_check_that_fails_in_a_rank_that_does_not_decide_stops_the_server(tiny_model):
    flags, env = ("--tp", 2, "--skip-server-warmup"), {"FAILING_TP_RANK": "1"}
    with serve(tiny_model, *flags, program=PLUGGED, env=env) as server:
        with suppress(httpx2.TransportError):  # the reply races with the stop
            server.post("/generate", generate_body())
        assert server.wait_for_exit() == 1
        assert "the scheduler TP1 failed: the subclass's check has failed" in server.log()


def test_preemption_and_a_random_order_change_no_bit(server):
    prompts = [list(range(200 * i, 200 * i + 60)) for i in range(1, 7)]
    alone = [continued(server, prompt, 60)[0] for prompt in prompts[-2:]]
    body = generate_body(60, None, input_ids=prompts, return_logprob=True)
    together = [reply["meta_info"] for reply in server.post("/generate", body).json()]
    assert [meta["output_token_logprobs"] for meta in together[-2:]] == alone
    assert server.get("/server_info").json()["internal_states"][0]["retractions"] > 0


def test_a_grammar_and_sampling_work_beside_an_abort(server):
    def ask(seed):
        params = {"regex": "[ab]{3}-[0-9]{2}", "temperature": 1, "sampling_seed": seed}
        return server.post("/generate", {"text": "Hi", "sampling_params": params}).json()["text"]

    assert server.post("/pause_generation", {"mode": "in_place"}).status_code == 200
    doomed = OpenStream(server, ENDLESS, rid="doomed")
    with ThreadPoolExecutor(3) as pool:
        texts = pool.map(ask, (1, 2, 1))
        server.post("/continue_generation", {})
        server.post("/abort_request", {"rid": "doomed"})
        first, second, again = texts
    assert first == again != second and len(first) == 6 and first[3] == "-"
    assert doomed.last_event()["meta_info"]["finish_reason"]["type"] == "abort"


def test_weights_change_on_all_ranks_or_on_none(server, tiny_model, tmp_path):
    def update(folder):
        return server.post("/update_weights_from_disk", {"model_path": str(folder)}).json()

    before, _ = continued(server, PROMPT)
    for layer in (0, 1):  # only one stage can notice
        folder, tensors = write_tiny_model(tmp_path / str(layer)), random_tensors(CONFIG, seed=1)
        del tensors[name := f"model.layers.{layer}.mlp.up_proj.weight"]
        write_safetensors(folder / "model.safetensors", tensors)
        assert not (reply := update(folder))["success"] and name in reply["message"]
        assert server.post("/flush_cache").status_code == 200
        assert continued(server, PROMPT)[0] == before
    assert update(write_tiny_model(tmp_path / "new", seed=1))["success"]
    after, cached = continued(server, PROMPT)
    assert after != before and cached == 0
    assert update(tiny_model)["success"]
    assert continued(server, PROMPT)[0] == before


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_5_moe", "--tp 2 --pp 2"), ("gemma4", "--tp 2 --pp 2 --backend torch")],
)
def test_hybrid_models_match_transformers_and_reuse_prefixes(family, flags, tiny_model, tmp_path):
    from tests.models import families

    rows = families.write_model(tmp_path, families.CONFIGS[family])
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    prompt = families.PROMPT
    expected = [row[token] for row, token in zip(rows, prompt[1:], strict=True)]
    flags = (*flags.split(), "--chunked-prefill-size", 16, "--max-total-tokens", 2048)
    with serve(tmp_path, *flags, "--skip-server-warmup") as server:
        cold, _ = continued(server, prompt)
        warm, cached = continued(server, prompt)
        assert cached > 0 and logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-3)
        found = logprobs(scored(server, prompt)["input_token_logprobs"])
        assert found == pytest.approx(expected, abs=0.02)
