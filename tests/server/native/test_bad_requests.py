"""Whatever a client sends, it gets a clear refusal and nobody else notices."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.native.helpers import generate, greedy, paused, stream, wait_for_requests

VOCAB = 49152
FLOATS = "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty"
BAD_PARAMS = [
    *((name, value) for name in FLOATS.split() for value in (float("nan"), float("inf"), "1")),
    *[("temperature", -1), ("top_p", 0), ("repetition_penalty", 0), ("top_k", -2), ("top_k", 1.5)],
    *[("n", 0), ("n", 10**6), ("n", True), ("sampling_seed", 2**64), ("max_new_tokens", -2)],
    *[("min_new_tokens", 129), ("stream_interval", 0), ("ignore_eos", "yes")],
    *[("stop_token_ids", [-1]), ("stop_token_ids", [VOCAB]), ("stop_token_ids", 5)],
    *[("logit_bias", {"-1": 1}), ("logit_bias", {VOCAB: 1}), ("logit_bias", {"1": "up"})],
    *[("logit_bias", {"1": float("nan")}), ("logit_bias", [1]), ("custom_params", {"a": 2**70})],
    *[("stop", 5), ("stop", [None]), ("stop", ["a"] * 1000), ("stop_regex", "(")],
    ("json_schema", '{"type": "object", "properties": {"a": "string"}}'),
    ("max_tokens", 5),
]
BAD_FIELDS = [
    *[("text", ""), ("text", 5), ("text", []), ("text", ["a", 5]), ("text", None)],
    *[("input_ids", ids) for ids in ([-1], [VOCAB], [1.5], [True], [], [[1], 2], "1", [2**70])],
    *[("top_logprobs_num", 10**6), ("token_ids_logprob", [VOCAB]), ("logprob_start_len", 2)],
    *[("sampling_params", "hot"), ("sampling_params", [{}]), ("rid", 5), ("priority", 2**63)],
    *[("cache_salt", 5), ("lora_path", "a"), ("image_data", "a"), ("return_hidden_states", True)],
    *[("temperature", 0), ("max_new_tokens", 5), ("regex", "a"), ("guided_choice", ["a"])],
]


def refusal(reply, status=400):
    assert reply.status_code == status, (reply.request.content[:200], reply.text)
    return reply.json()["error"]


def post_raw(server, content, path="/generate"):
    return server.client.post(path, content=content)


def test_each_bad_field_is_named_and_a_good_stream_is_unchanged(tiny_server):
    bodies = [(name, {"text": "a", "sampling_params": {name: value}}) for name, value in BAD_PARAMS]
    for name, value in BAD_FIELDS:
        prompt = {} if name == "input_ids" else {"text": "a"}
        bodies.append((name, prompt | {"return_logprob": True, name: value}))
    expected = generate(tiny_server, greedy(30), text="good")["output_ids"]
    with ThreadPoolExecutor() as threads:
        with paused(tiny_server):
            good = threads.submit(stream, tiny_server, greedy(30), text="good")
            wait_for_requests(tiny_server, 1)
            for name, body in bodies:
                for streams in (False, True):
                    reply = post_raw(tiny_server, json.dumps(body | {"stream": streams}))
                    assert name in refusal(reply)["message"], body
        assert good.result()[-1]["output_ids"] == expected


@pytest.mark.parametrize("streams", [False, True])
def test_a_prompt_over_the_context_is_refused_with_both_numbers(tiny_server, streams):
    error = refusal(tiny_server.post("/generate", {"input_ids": [7] * 8193, "stream": streams}))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input_ids")
    assert "8193" in error["message"] and "8192" in error["message"]


def test_a_prompt_that_fills_the_context_can_only_be_scored(tiny_server):
    refusal(tiny_server.post("/generate", {"input_ids": [7] * 8192}))
    asked = {"return_logprob": True, "logprob_start_len": 8190}
    result = generate(tiny_server, greedy(0), input_ids=[7] * 8192, **asked)
    assert len(result["meta_info"]["input_token_logprobs"]) == 2


def test_a_compressed_body_is_refused_as_such(tiny_server):
    body, headers = gzip.compress(b'{"text": "a"}'), {"content-encoding": "GZIP"}
    reply = tiny_server.client.post("/generate", content=body, headers=headers)
    assert "without gzip compression" in refusal(reply, 415)["message"]


def test_huge_prompts_are_refused_without_tokenizing_them(tiny_server):
    body = json.dumps({"text": "word " * 4_000_000}).encode()
    refusal(post_raw(tiny_server, body), 413)
    refusal(post_raw(tiny_server, iter([body[: 2**20], body[2**20 :]])), 413)  # with no length
    error = refusal(tiny_server.post("/generate", {"text": "word " * 3_000_000}))
    assert error["code"] == "context_length_exceeded" and "more than" in error["message"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{"text": "a",}', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid JSON"),
        (b'["a"]', "must be a JSON object"),
        (b"", "text or input_ids is needed"),
        (b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
        (b'{"text": "a", "priority": 1e999}', "priority must be a finite number"),
        (b'{"text": "a", "priority": ' + b"9" * 5000 + b"}", "not valid JSON"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_explained(tiny_server, content, reason):
    assert reason in refusal(post_raw(tiny_server, content))["message"]


def test_bodies_as_people_write_them_work_like_clean_ones(tiny_server):
    expected = generate(tiny_server, text="é\ufffd")["output_ids"]
    nulls = dict.fromkeys(("input_ids", "rid", "stream", "lora_path", "logprob_start_len"))
    params = greedy(8.0) | dict.fromkeys(("stop", "top_k", "regex", "logit_bias", "n"))
    body = {"text": "é\ud83d", "sampling_params": params, "from_another_server\n": 1} | nulls
    text = json.dumps(body, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert post_raw(tiny_server, text.encode(encoding)).json()["output_ids"] == expected
    assert tiny_server.log().count(r"'from_another_server\n'") == 1


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": ["a", 1]}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [[1], 2]}, "tokens"),
        ("/v1/score", {"query": "a", "items": ["b"]}, "label_token_ids"),
        ("/v1/score", {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items"),
        ("/v1/score", {"query": [1], "items": [[VOCAB]], "label_token_ids": [1]}, "items"),
        ("/abort_request", {}, "rid"),
        ("/pause_generation", {"mode": ["nap"]}, "mode"),
        ("/update_weights_from_disk", {"model_path": "a\0"}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/", "flush_cache": False}, "flush_cache"),
    ],
)
def test_the_other_routes_name_their_bad_fields(tiny_server, path, body, name):
    assert refusal(tiny_server.post(path, body))["param"] == name


def test_a_grammar_that_needs_a_byte_without_a_token_is_the_requests_fault(tiny_server):
    """This vocabulary has none for 0xF1, with which the character starts."""
    body = {"text": "a", "sampling_params": {"regex": "b\U0006e000"}}
    reply = tiny_server.post("/generate", body)
    assert reply.status_code == 400 and "with this model's tokens" in reply.text
