"""`/generate` and `/v1/score` on a real server."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.server.native.helpers import generate, greedy, stream

PROMPT = "The capital of France is"


def tokenize(server, text):
    return server.post("/tokenize", {"prompt": text}).json()["tokens"]


def test_a_result_has_sglangs_shape(real_server):
    result = generate(real_server, greedy(3), text=PROMPT, rid="mine")
    meta = result.pop("meta_info")
    assert result["text"].startswith(" Paris") and len(result["output_ids"]) == 3
    assert meta.pop("e2e_latency") > 0
    assert meta == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 3},
        "prompt_tokens": 5,
        "completion_tokens": 3,
        "cached_tokens": 0,
        "weight_version": "default",
        "total_retractions": 0,
    }


def test_a_stream_is_cumulative_and_ends_as_the_plain_result(tiny_server):
    body = {"text": PROMPT, "return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
    plain, events = (
        generate(tiny_server, greedy(40), **body),
        stream(tiny_server, greedy(40), **body),
    )
    for event in events:
        count = event["meta_info"]["completion_tokens"]
        assert event["output_ids"] == plain["output_ids"][:count]
        assert plain["text"].startswith(event["text"])
        assert (event["meta_info"]["finish_reason"] is None) == (event is not events[-1])
    for result in (plain, events[-1]):
        del result["meta_info"]["id"], result["meta_info"]["e2e_latency"]
    assert events[-1] == plain


def test_a_batch_is_a_flat_list_prompt_by_prompt(tiny_server):
    texts, seeded = ["one", "two"], {"n": 2, "sampling_seed": 5, "max_new_tokens": 6}
    results = generate(tiny_server, [seeded, seeded], text=texts, rid="b")
    assert [result["meta_info"]["id"] for result in results] == ["b_0", "b_0", "b_1", "b_1"]
    ids = [result["output_ids"] for result in results]
    assert ids[0] != ids[1]
    assert ids[2] == generate(tiny_server, seeded | {"n": 1}, text="two")["output_ids"]
    events = stream(tiny_server, seeded, input_ids=tokenize(tiny_server, texts))
    assert {e["index"]: e["output_ids"] for e in events} == dict(enumerate(ids))
    assert isinstance(generate(tiny_server, text=["one"]), list)


def test_the_default_length_is_128_and_a_large_one_is_clamped(tiny_server):
    assert len(generate(tiny_server, {"ignore_eos": True}, text="a")["output_ids"]) == 128
    for limit in (8192, None):
        result = generate(tiny_server, greedy(limit, ignore_eos=True), input_ids=[7] * 8190)
        assert result["meta_info"]["finish_reason"] == {"type": "length", "length": 2}


def test_stop_strings_across_token_edges_agree_in_both_modes(tiny_server):
    full = generate(tiny_server, greedy(12), text=PROMPT)["text"]
    for offset in range(min(30, len(full) - 5)):
        stop = full[offset : offset + 5]
        params = greedy(12, stop=[stop, full[-3:] + "\0"])
        plain = generate(tiny_server, params, text=PROMPT)
        events = stream(tiny_server, params, text=PROMPT)
        assert plain["text"] == events[-1]["text"] == full[: full.index(stop)]
        assert all(plain["text"].startswith(event["text"]) for event in events)
        assert plain["output_ids"] == events[-1]["output_ids"]
        assert plain["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert stream(tiny_server, greedy(12, stop=full[-3:] + "\0"), text=PROMPT)[-1]["text"] == full


def test_eos_stops_unless_ignored_or_too_early(tiny_server):
    forced = greedy(4, logit_bias={"2": 100}, skip_special_tokens=False)
    result = generate(tiny_server, forced, text="a")
    assert (result["text"], result["output_ids"]) == ("", [2])
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}
    assert generate(tiny_server, forced | {"no_stop_trim": True}, text="a")["text"] == "<|im_end|>"
    assert generate(tiny_server, forced | {"ignore_eos": True}, text="a")["output_ids"] == [2] * 4
    assert (
        generate(tiny_server, forced | {"min_new_tokens": 2}, text="a")["output_ids"].index(2) == 2
    )


def test_prompt_logprobs_equal_those_of_generating_and_ignore_the_cache(tiny_server):
    prompt = list(range(100, 140))
    asked = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [9, 8]}
    made = generate(tiny_server, greedy(5), input_ids=prompt, **asked)
    whole, out = prompt + made["output_ids"], made["meta_info"]
    assert out["input_token_logprobs"] == [[None, 139, None]]
    assert [top[0] for top in out["output_top_logprobs"]] == out["output_token_logprobs"]
    for start in (0, 0, 35):
        scored = generate(tiny_server, greedy(0), input_ids=whole, logprob_start_len=start, **asked)
        meta = scored["meta_info"]
        assert scored["output_ids"] == meta["output_token_logprobs"] == []
        assert [entry[1] for entry in meta["input_token_logprobs"]] == whole[start:]
        assert meta["input_token_logprobs"][0][0] is meta["input_top_logprobs"][0] is None
        for kind in ("token", "top", "token_ids"):
            assert meta[f"input_{kind}_logprobs"][-5:] == out[f"output_{kind}_logprobs"]
        assert [entry[1] for entry in meta["input_token_ids_logprobs"][1]] == [9, 8]


def test_logprobs_can_carry_their_text(tiny_server):
    asked = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": 0}
    meta = generate(tiny_server, text=PROMPT, **asked)["meta_info"]
    assert "".join(entry[2] for entry in meta["input_token_logprobs"]) == PROMPT


def test_a_salt_keeps_caches_apart(tiny_server):
    def cached(**salt):
        result = generate(tiny_server, input_ids=list(range(500, 540)), **salt)
        return result["meta_info"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="a")] == [0, 32]
    assert [cached(cache_salt="b"), cached(extra_key="c"), cached(extra_key="c")] == [0, 0, 32]


def test_score_gives_the_probabilities_of_the_labels(real_server):
    labels = tokenize(real_server, " Paris Rome")
    body = {"query": "The capital of", "items": [" France is", " Italy is"]}
    body["label_token_ids"] = labels
    france, italy = real_server.post("/v1/score", body).json()["scores"]
    assert france[0] > france[1] and italy[0] < italy[1]
    meta = generate(real_server, greedy(1), text=PROMPT, return_logprob=True)["meta_info"]
    assert france[0] == pytest.approx(math.exp(meta["output_token_logprobs"][0][0]))
    by_ids = {
        "query": tokenize(real_server, " France is"),
        "items": [tokenize(real_server, "The capital of")],
        "item_first": True,
        "apply_softmax": True,
    }
    reply = real_server.post("/v1/score", body | by_ids).json()
    assert reply["scores"] == [pytest.approx([p / sum(france) for p in france])]
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", 5)


def test_grammars_hold_in_a_mixed_batch_and_leave_the_others_alone(tiny_server):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "why": {"type": "string", "maxLength": 9}},
        "required": ["ok", "why"],
        "additionalProperties": False,
    }
    params = [
        {"json_schema": json.dumps(schema), "n": 3, "sampling_seed": 1},
        {"regex": "[0-9]{3}-[A-Z]", "min_new_tokens": 50},
        {"ebnf": 'root ::= "yes" | "no"', "ignore_eos": True},
        greedy(60),
    ]
    with ThreadPoolExecutor() as threads:
        mixed = threads.submit(generate, tiny_server, params, text=["a"] * 4)
        alone = generate(tiny_server, greedy(60), text="a")
    *objects, code, answer, free = mixed.result()
    for result in objects:
        jsonschema.validate(json.loads(result["text"]), schema)
    assert re.fullmatch(r"\d{3}-[A-Z]", code["text"]) and answer["text"] in ("yes", "no")
    assert {r["meta_info"]["finish_reason"]["type"] for r in (*objects, code, answer)} == {"stop"}
    assert free["output_ids"] == alone["output_ids"]


def test_a_grammar_starts_after_its_marker(tiny_server):
    [marker] = tokenize(tiny_server, "<empty_output>")
    params = greedy(20, regex="[0-9]{2}", grammar_after="<empty_output>", logit_bias={marker: 99})
    result = generate(tiny_server, params, text="a")
    assert result["output_ids"][0] == marker and re.fullmatch(r"\n*\d\d", result["text"])


def test_tokenize_and_detokenize_round_trip(tiny_server):
    texts = ["Hello, 世界 🦙", "<|im_start|>a", ""]
    reply = tiny_server.post("/v1/tokenize", {"prompt": texts}).json()
    assert reply["count"] == [len(ids) for ids in reply["tokens"]]
    assert reply["max_model_len"] == 8192
    body = {"tokens": reply["tokens"], "skip_special_tokens": False}
    assert tiny_server.post("/v1/detokenize", body).json() == {"text": texts}
    assert tiny_server.post("/detokenize", {"tokens": reply["tokens"][1]}).json() == {"text": "a"}
