import openai
import pytest
from openai.types import Completion

from tests.server.chat.clients import events, openai_client, say

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of this whole API
EOS = 2
IDS = [504, 3575, 282, 4649, 314]  # "The capital of France is"


def complete(server, **body):
    reply = server.post("/v1/completions", {"temperature": 0} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_real_model_continues_text_and_token_ids_alike(real_server):
    create = openai_client(real_server).completions.create
    by_text = create(model="any", prompt="The capital of France is", temperature=0, max_tokens=4)
    by_ids = create(model="any", prompt=IDS, temperature=0, max_tokens=4)
    assert by_text.choices[0].text.startswith(" Paris")
    assert by_ids.choices == by_text.choices
    assert (by_ids.usage.prompt_tokens, by_ids.usage.total_tokens) == (
        5,
        5 + by_ids.usage.completion_tokens,
    )


def test_choices_come_prompt_by_prompt_and_a_prompt_counts_once(tiny_server):
    body = {"max_tokens": 3, "temperature": 1, "seed": 5, "n": 2, "ignore_eos": True}
    both = complete(tiny_server, prompt=[IDS, [7, 8]], **body)
    alone = [complete(tiny_server, prompt=ids, **body)["choices"] for ids in (IDS, [7, 8])]
    texts = [choice["text"] for choice in Completion.model_validate(both).model_dump()["choices"]]
    assert texts == [choice["text"] for choices in alone for choice in choices]
    assert len(set(texts)) == 4
    assert [choice["index"] for choice in both["choices"]] == [0, 1, 2, 3]
    assert (both["usage"]["prompt_tokens"], both["usage"]["completion_tokens"]) == (7, 12)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_plain_reply(tiny_server, echo):
    options = {
        "model": "any",
        "prompt": ["Où?", "B"],
        "n": 2,
        "seed": 1,
        "logprobs": 2,
        "echo": echo,
    }
    create = openai_client(tiny_server, strict=False).completions.create  # its types have no nulls
    plain = create(**options)
    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], plain.usage.completion_tokens)
    for whole in plain.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for key, values in whole.logprobs.model_dump().items():
            assert [value for part in parts for value in getattr(part.logprobs, key)] == values


def test_top_p_zero_is_greedy(tiny_server):
    narrowest = complete(tiny_server, prompt="Hi", temperature=1, top_p=0)
    assert narrowest["choices"] == complete(tiny_server, prompt="Hi")["choices"]


def test_a_stream_has_usage_only_if_asked(tiny_server):
    reply = tiny_server.post("/v1/completions", {"prompt": "Hi", "stream": True})
    assert reply.text.endswith("data: [DONE]\n\n")
    assert all(chunk["choices"] and "usage" not in chunk for chunk in events(reply))


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_prompts_are_scored_as_lm_eval_needs(tiny_server, max_tokens):
    prompts = [list(range(100 + max_tokens, 140)), [9]]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    cold = complete(tiny_server, **body, logit_bias={EOS: 100})
    assert complete(tiny_server, **body, logit_bias={EOS: 100})["choices"] == cold["choices"]
    for ids, choice in zip(prompts, cold["choices"], strict=True):
        logprobs = choice["logprobs"]
        assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
        first, *rest = zip(
            *map(logprobs.get, ["tokens", "token_logprobs", "top_logprobs"]), strict=True
        )
        assert first[1:] == (None, None)
        assert all(top[token] == logprob < 0 and len(top) <= 2 for token, logprob, top in rest)


def test_offsets_point_at_the_tokens_and_parts_of_characters_are_told_apart(scripted_server):
    body = {"prompt": "A 🦩 is", "echo": True, "logprobs": 0, **say(" pink 🦩")}
    [choice] = complete(scripted_server, **body)["choices"]
    assert choice["text"] == "A 🦩 is pink 🦩"
    offsets = dict(
        zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    )
    assert (offsets["A"], offsets[" is"], offsets[" pink"]) == (0, 3, 6)
    assert "bytes:\\xa9" in offsets


def test_a_stop_string_is_cut_and_reported(scripted_server):
    [choice] = complete(scripted_server, prompt="A", stop=["o th"], **say("one two three"))[
        "choices"
    ]
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == (
        "one tw",
        "stop",
        "o th",
    )


def test_a_repeated_prompt_reports_its_cached_tokens(tiny_server):
    body = {"prompt": list(range(2000, 2100)), "max_tokens": 1}
    details = [
        complete(tiny_server, **body, **salt)["usage"]["prompt_tokens_details"]["cached_tokens"]
        for salt in ({}, {}, {"cache_salt": "other"})
    ]
    assert details[0] == details[2] == 0 and 84 <= details[1] < 100


def test_a_large_max_tokens_is_clamped_and_a_long_prompt_is_refused(tiny_server):
    [card] = openai_client(tiny_server).models.list().data
    limit = card.max_model_len
    body = {"prompt": [5] * (limit + 1), "stream": True}
    reply = tiny_server.post("/v1/completions", body)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (
        400,
        "context_length_exceeded",
        "prompt",
    )
    assert str(limit) in error["message"] and str(limit + 1) in error["message"]
    reply = complete(tiny_server, prompt="Hi", max_tokens=limit, logit_bias={EOS: 100})
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_the_model_is_found_by_its_name_only(tiny_server, tiny_model):
    models = openai_client(tiny_server).models
    assert models.retrieve(str(tiny_model)).id == str(tiny_model)
    with pytest.raises(openai.NotFoundError) as caught:
        models.retrieve("gpt-4")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            ("prompt", bad)
            for bad in (None, "", [], [[]], 7, [-1], [49152], ["a", 1], [1, "a"], {})
        ),
        *(("max_tokens", -2), ("max_tokens", "5"), ("min_tokens", 17), ("n", 10**6), ("n", 0)),
        *(("logprobs", 10**6), ("logprobs", True), ("seed", 2**64), ("echo", "yes")),
        *(("temperature", -1), ("top_p", 2), ("repetition_penalty", 0), ("stop", [1])),
        *(("logit_bias", {"-1": 1}), ("stop_token_ids", [49152]), ("priority", "high")),
        *(("suffix", "end"), ("best_of", 3), ("lora_path", "a"), ("rid", ["a", "b"])),
        *(("regex", "("), ("json_schema", {"properties": {"a": "string"}}), ("stream_options", 1)),
    ],
)
def test_a_bad_field_is_named_before_any_stream(tiny_server, field, value, stream):
    reply = tiny_server.post("/v1/completions", {"prompt": "Hi", "stream": stream, field: value})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        field,
    )
    assert field in error["message"]
