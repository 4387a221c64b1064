"""The server's defaults and the model's suppressed tokens, and ways to see the prompt."""

import json
import shutil

import pytest

from tests.server.chat.clients import CHAT_TOOLS, HELLO
from tests.servers import serve
from treadle import ConfigError, Engine

A, B, C = 81, 82, 83  # the ids of "a", "b" and "c"
PREFERRED = {"temperature": 0, "max_new_tokens": 3, "logit_bias": {A: 90, B: 60, C: 30}}
TEMPLATE = "{{ mood }}:{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
PROMPT = "calm:<system>Be brief.<user>Hi"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
    "/v1/completions": {"prompt": PROMPT},
    "/generate": {"text": PROMPT},
}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Under `PREFERRED` it would say "aaa", but may never say "a", nor begin with "b"."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("defaults") / "model")
    generation = {"suppress_tokens": [A, 10**6], "begin_suppress_tokens": [B], "temperature": 999}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    flags = (
        *("--preferred-sampling-params", json.dumps(PREFERRED), "--log-requests"),
        *("--default-system-prompt", "Be brief.", "--threads", 1),
        *("--default-chat-template-kwargs", '{"mood": "calm"}'),
    )
    with serve(model, *flags) as server:
        yield server


def chat(server, **fields):
    reply = server.post("/v1/chat/completions", {"messages": HI} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("path", BODIES)
def test_every_api_has_the_defaults_and_is_logged(server, path):
    assert '"cbb"' in server.post(path, BODIES[path] | {"rid": path}).text
    [asked, answered] = (line for line in server.log().splitlines() if f" {path!r}: " in line)
    assert asked.endswith(f"prompt tokens: {PROMPT!r}")
    assert answered.endswith(f"Reply {path!r}: length, 3 tokens: 'cbb'")


def test_a_request_wins_over_the_defaults(server):
    assert chat(server, max_tokens=5) == "cbbbb"
    assert chat(server, logit_bias={A: 100, C: 50}) == "ccc"
    assert chat(server, max_tokens=-1, regex="(1,){4}") == "1,1,1,1,"
    own = [{"role": "developer", "content": "Shout."}, *HI]
    body = {"messages": own, "chat_template_kwargs": {"mood": "wild"}}
    assert server.post("/apply-template", body).json() == {"prompt": "wild:<system>Shout.<user>Hi"}


def test_a_late_system_message_leaves_the_default_in_place(server):
    body = {"messages": [*HI, {"role": "system", "content": "Shout."}]}
    assert server.post("/apply-template", body).json()["prompt"].startswith(PROMPT)


def test_a_grammar_gets_a_suppressed_token_only_if_it_allows_no_other(server):
    assert [chat(server, regex=it) for it in ("[ac]", "[bc]", "a", "b")] == ["c", "c", "a", "b"]


def test_logged_text_stays_on_its_line(server):
    text = "one\n[2030] two\x1b[2J\u202e%s"
    chat(server, messages=[{"role": "user", "content": text}], user=text, rid=text, n=2)
    lines = [line for line in server.log().splitlines() if "two" in line]
    assert [line.count(repr(text)[1:-1]) for line in lines] == [3, 1, 1]


def test_an_engine_has_them_too(model, caplog):
    defaults = {"default_system_prompt": "Be brief.", "log_requests": True}
    defaults["default_chat_template_kwargs"] = {"mood": "calm"}
    preferred = PREFERRED | {"min_new_tokens": 2}
    with Engine(model_path=model, threads=1, preferred_sampling_params=preferred, **defaults) as it:
        assert it.chat(HI)["choices"][0]["message"]["content"] == "cbb"
        assert it.generate("Hi")["text"] == "cbb"
        assert it.generate("Hi", {"max_new_tokens": 1})["text"] == "c"
        assert it.get_model_info()["preferred_sampling_params"]["max_new_tokens"] == 3
    assert repr(PROMPT) in caplog.text


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"max_tokens": 5}, "did you mean max_new_tokens"),
        ({"top_p": 2}, "top_p must be"),
        ({"logit_bias": {"99999": 1}}, "token ids are from 0"),
        ({"stop_regex": "("}, "is not valid"),
        ({"regex": "a"}, "cannot hold regex"),
        ('{"top_k": 1}', "must be a JSON object"),
    ],
)
def test_bad_sampling_defaults_stop_the_start(tiny_model, params, words):
    with pytest.raises(ConfigError, match=f"^--preferred-sampling-params.*{words}"):
        Engine(model_path=tiny_model, preferred_sampling_params=params)


@pytest.mark.parametrize(
    "fields", [{}, {"tools": CHAT_TOOLS}, {"add_generation_prompt": False}], ids=str
)
def test_the_shown_prompt_is_the_one_that_is_run(tiny_server, fields):
    body = {"messages": HELLO, "max_tokens": 4, "temperature": 0} | fields
    prompt = tiny_server.post("/apply-template", body).json()["prompt"]
    assert prompt.endswith("assistant\n") == fields.get("add_generation_prompt", True)
    assert ("get_weather" in prompt) == ("tools" in fields)
    tokenized = tiny_server.post("/tokenize", body).json()
    assert tokenized == tiny_server.post("/tokenize", {"prompt": prompt}).json()
    usage = tiny_server.post("/v1/chat/completions", body).json()["usage"]
    assert usage["prompt_tokens"] == tokenized["count"]


def test_tokenize_takes_one_kind_of_input(tiny_server):
    for name, value in (("prompt", "a"), ("add_special_tokens", True)):
        reply = tiny_server.post("/tokenize", {"messages": HELLO, name: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
