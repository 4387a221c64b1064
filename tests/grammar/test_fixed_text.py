"""Added tokens in fixed text, and prefills."""

import json
import re

import pytest

from tests.grammar.following import EOS
from treadle.grammar.lark import LarkBuilder

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "text", ["<think>", "a</tool_call>\n<think></think>b", "[ARGS]x<|im_end|>", "é<|python_tag|>"]
)
def test_fixed_text_may_hold_added_tokens(follower, text):
    quoted = json.dumps(text, ensure_ascii=False)
    letters = " ".join(json.dumps(letter) for letter in text)
    for kind, source, reply in [
        ("regex", re.escape(text), text),
        ("ebnf", f"root ::= {letters}", text),
        ("lark", f"start: {quoted}", text),
        ("json_schema", {"const": text}, quoted),
    ]:
        assert follower.random_reply(follower.start(kind, source), 0) == reply


def test_a_token_may_come_before_such_text(follower):
    matcher = follower.start("lark", 'start: "a" <tool_call> "<think>" /[0-9]/')
    assert re.fullmatch(r"a<tool_call><think>\d", follower.random_reply(matcher, 0))


def test_the_model_may_write_a_quoted_token_as_it_knows_it(follower):
    ids = follower.tokenizer.added_tokens
    matcher = follower.start("regex", r"<think>[a-z]*<\/think>(yes|no)")
    assert follower.allowed(matcher).tolist() == [ids["<think>"]]
    matcher.consume(ids["<think>"])
    assert set(ids.values()) & set(follower.allowed(matcher)) == {ids["</think>"]}
    matcher.consume(ids["</think>"])
    assert follower.random_reply(matcher, 0) in ("yes", "no")


def test_other_added_tokens_stay_out_of_free_text(follower):
    matcher = follower.start(
        "json_schema", {"type": "string", "description": "<think>"}, prefill='"'
    )
    assert not set(follower.tokenizer.added_tokens.values()) & set(follower.allowed(matcher))


@pytest.mark.parametrize("trigger", ["<tool_call>", "<tool_call>\n", "<tool_"])
def test_a_structural_tag_may_begin_and_end_with_added_tokens(follower, trigger):
    structures = [
        {"begin": "<tool_call>\n", "schema": {"enum": [7]}, "end": "\n</tool_call>"},
        {"begin": "<fn>", "schema": {"enum": [8]}, "end": "</fn>"},
    ]
    spec = {"structures": structures, "triggers": [trigger, "<fn"]}
    matcher = follower.start("structural_tag", spec)
    assert follower.matches(matcher, "a<fn>8</fn>b<tool_call>\n7\n</tool_call>c")
    assert not follower.matches(matcher, "<tool_call>\n8\n</tool_call>")
    for token_id in follower.tokenizer.encode("So<tool_call>\n7\n</tool_call>"):
        assert token_id in follower.allowed(matcher)
        matcher.consume(token_id)
    assert EOS in follower.allowed(matcher)


def test_a_grammar_goes_on_from_any_prefill(follower):
    whole = '{"city": "Zürich"}'
    for length in range(len(whole) + 1):
        matcher = follower.start("json_schema", CITY, prefill=whole[:length])
        reply = json.loads(whole[:length] + follower.random_reply(matcher, length))
        assert reply in [{"city": "Paris"}, {"city": "Zürich"}]
    assert follower.allowed(matcher).tolist() == [EOS, follower.tokenizer.added_tokens["<|call|>"]]


def test_a_prefill_passes_through_the_frame(follower):
    lark = LarkBuilder({"</think>": follower.tokenizer.added_tokens["</think>"]})
    frame = lark.grammar(f"{lark.anything_through('</think>')} @answer")
    matcher = follower.start("regex", "yes|no", frame, prefill="<think>Hm</think>y")
    assert follower.random_reply(matcher, 0) == "es"


def test_a_prefill_that_does_not_fit_is_refused_where_it_parts(follower):
    with pytest.raises(ValueError, match="prefill: 'Rome' cannot follow"):
        follower.compile("json_schema", CITY, prefill='{"city": "Rome')
