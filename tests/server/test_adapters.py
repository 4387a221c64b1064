"""LoRA adapters on a server: picking, loading and unloading them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

import treadle
from tests.adapters import write_adapter
from tests.servers import serve
from treadle.cli.main import main

PROMPT = list(range(100, 170))
ADMIN = {"Authorization": "Bearer root"}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        write_adapter(tiny_model, folder, seed, lora_alpha=30)
    return [str(folder) for folder in folders]


@pytest.fixture(scope="module")
def server(tiny_model, adapters):
    flags = ("--lora-paths", f"a={adapters[0]}", f"b={adapters[1]}", "--max-loaded-loras", 3)
    flags += ("--served-model-name", "base", "--admin-api-key", "root", "--tokenizer-worker-num", 2)
    with serve(tiny_model, "--threads", 1, *flags) as server:
        yield server


def generate(server, name=None, tokens=6):
    settings = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = {
        "input_ids": PROMPT,
        "lora_path": name,
        "sampling_params": settings,
        "return_logprob": True,
    }
    info = server.post("/generate", body).json()["meta_info"]
    return info["output_token_logprobs"], info["cached_tokens"]


def change(server, route, name, path=None, **fields):
    return server.post(route, {"lora_name": name, "lora_path": path, **fields}, headers=ADMIN)


def test_every_api_picks_an_adapter(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    messages, greedy = [{"role": "user", "content": "Hi"}], {"temperature": 0}

    def chat(model, **extra):
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=8, extra_body=extra, **greedy
        )
        return reply.model, reply.choices[0].message.content

    base, first, second = map(chat, ("base", "a", "b"))
    assert [base[0], first[0], second[0]] == ["base", "a", "b"]
    assert len({base[1], first[1], second[1]}) == 3
    assert chat("base:a") == chat("default", lora_path="a") == first
    response = client.responses.create(model="b", input=messages, max_output_tokens=8, **greedy)
    assert (response.model, response.output_text) == second
    other = anthropic.Anthropic(base_url=server.url, api_key="none")
    message = other.messages.create(model="a", messages=messages, max_tokens=8, extra_body=greedy)
    assert (message.model, message.content[0].text) == first
    cards = [(card.id, getattr(card, "parent", None)) for card in client.models.list()]
    assert cards == [("base", None), ("a", "base"), ("b", "base")]
    with pytest.raises(
        openai.NotFoundError,
        match="no adapter 'c'; the base model is 'base', and the adapters are: 'a'",
    ):
        client.completions.create(model="c", prompt="Hi", stream=True)
    with pytest.raises(openai.BadRequestError, match="differs from the adapter in model"):
        chat("a", lora_path="b")


def test_the_native_routes_pick_an_adapter(server):
    def scores(**fields):
        body = {"query": "The capital", "items": [" is"], "label_token_ids": [100, 200]}
        return server.post("/v1/score", body | fields)

    base, named, by_path = (
        scores(**it).json()["scores"] for it in ({}, {"model": "b"}, {"lora_path": "b"})
    )
    assert base != named == by_path
    params = {"temperature": 0, "max_new_tokens": 8}
    texts = [
        server.post("/generate", {"text": "Hi", "sampling_params": params} | it).json()["text"]
        for it in ({}, {"model": "b"}, {"lora_path": "b"})
    ]
    assert texts[0] != texts[1] == texts[2]
    gone = server.post("/generate", {"text": "Hi", "model": "gone"})
    assert scores(model="gone").status_code == gone.status_code == 404


def test_a_prompt_on_the_command_line_takes_the_one_adapter(tiny_model, adapters, capsys):
    def run(*paths):
        flags = ["--max-new-tokens", "8", "--temperature", "0", *["--lora-paths"] * bool(paths)]
        return main(["generate", str(tiny_model), "Hi", *flags, *paths]), capsys.readouterr()

    assert run()[1].out != run(adapters[0])[1].out
    status, printed = run(*adapters[:2])
    assert status == 2 and "only one adapter" in printed.err


def test_a_batch_of_adapters_gives_each_its_own_bits(server):
    names = [None, "a", "b"] * 3
    alone = {name: generate(server, name, 30)[0] for name in names[:3]}
    with ThreadPoolExecutor(len(names)) as pool:
        together = list(pool.map(lambda name: generate(server, name, 30)[0], names))
    assert together == [alone[name] for name in names]


def test_cached_kv_belongs_to_one_load_whatever_its_name(server, adapters):
    (first, _), (second, _) = generate(server, "a"), generate(server, "b")
    assert change(server, "/v1/load_lora_adapter", "c", adapters[0]).status_code == 200
    assert generate(server, "c") == (first, 0) and generate(server, "c") == (first, 64)
    assert (
        "unload one"
        in change(server, "/load_lora_adapter", "d", adapters[0]).json()["error_message"]
    )
    assert change(server, "/v1/unload_lora_adapter", "c").status_code == 200
    reply = change(server, "/load_lora_adapter", "c", adapters[1], pinned=True).json()
    assert reply["success"] and reply["loaded_adapters"]["c"] == adapters[1]
    assert generate(server, "c") == (second, 0)
    assert list(change(server, "/unload_lora_adapter", "c").json()["loaded_adapters"]) == ["a", "b"]


def test_an_open_request_keeps_the_adapter_that_it_began_with(server, adapters):
    expected = [generate(server, name, 40)[0] for name in "ab"]
    server.post("/pause_generation", {"mode": "in_place"}, headers=ADMIN)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(generate, server, "a", 40)
        while not server.get("/server_info").json()["internal_states"][0]["queued_requests"]:
            pass
        assert change(
            server, "/v1/load_lora_adapter", "a", adapters[1], load_inplace=True
        ).is_success
        assert "1 will be free" in change(server, "/v1/load_lora_adapter", "c", adapters[0]).text
        server.post("/continue_generation", {}, headers=ADMIN)
        assert [waiting.result()[0], generate(server, "a", 40)[0]] == expected
    assert change(server, "/v1/load_lora_adapter", "a", adapters[0], load_inplace=True).is_success


def test_refusals_change_nothing(server, adapters, tiny_server, tmp_path):
    before = generate(server, "a")[0]
    broken = shutil.copytree(adapters[1], tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"cut")
    for name, path, words in (
        ("a", adapters[1], "is loaded already"),
        ("base", adapters[1], "is a name of the base model"),
        ("c", str(tmp_path), "has no adapter_config.json"),
        ("c", str(broken), "is cut short"),
        ("c", None, "lora_path"),
    ):
        reply = change(server, "/v1/load_lora_adapter", name, path)
        assert reply.status_code == 400 and words in reply.text
    assert change(server, "/v1/unload_lora_adapter", "c").status_code == 404
    assert server.post("/unload_lora_adapter", {"lora_name": "a"}).status_code == 401
    assert generate(server, "a")[0] == before
    for route, body in (("/generate", {"text": "a"}), ("/load_lora_adapter", {"lora_name": "a"})):
        assert "--enable-lora" in tiny_server.post(route, body | {"lora_path": "a"}).text


def test_replicas_and_ranks_load_together_and_keep_adapters_over_an_update(
    tiny_model, adapters, tmp_path
):
    def replies(name):
        settings = {"max_new_tokens": 6, "temperature": 0}
        found = engine.generate(input_ids=[PROMPT] * 2, sampling_params=settings, lora_path=name)
        return [it["output_ids"] for it in found]

    layout = {"dp_size": 2, "pp_size": 2, "load_balance_method": "round_robin", "threads": 1}
    with treadle.Engine(tiny_model, enable_lora=True, **layout) as engine:
        gone = shutil.copytree(adapters[1], tmp_path / "gone")
        assert engine.load_lora_adapter("b", gone).success
        assert engine.load_lora_adapter("a", adapters[0]).loaded_adapters == {
            "b": str(gone),
            "a": adapters[0],
        }
        first, second = replies("a")
        assert first == second != replies(None)[0]
        assert engine.unload_lora_adapter("b").success
        (gone / "adapter_config.json").write_text(json.dumps({"use_dora": True}))
        assert "use_dora" in engine.load_lora_adapter("b", gone).error_message
        assert engine.update_weights_from_disk(tiny_model)[0]
        assert replies(["a", "a"]) == [first, first]
