"""The grammars of tool choices, run by llguidance on real tokenizers."""

import asyncio
import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.chat_samples import WEATHER, write_tokenizer_with_markers
from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.formats import (
    Gemma4,
    Granite,
    Harmony,
    Hermes,
    Lfm2,
    Llama3,
    Mistral,
    MistralList,
    QwenXml,
)
from treadle.chat.parsers.constraint import grammar_frame
from treadle.chat.parsers.reply import ReplyParser
from treadle.chat.parsers.syntax import REASONING_TAGS, ReplySyntax
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.frontend.constraints import compile_grammar
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.validation import read_sampling_params
from treadle.grammar.compiler import GrammarCompiler
from treadle.text.tokenizer import Tokenizer

EOS = 2
FORMATS = [Hermes(), QwenXml(), Llama3(), Mistral(), MistralList(), Gemma4(), Granite(), Lfm2()]
each_format = pytest.mark.parametrize("tool_format", FORMATS, ids=lambda it: type(it).__name__)
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


class Checker:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        size = self.tokenizer.backend.get_vocab_size()
        self._compiler = GrammarCompiler(self.tokenizer.added_tokens, size)
        self._grammar_tokenizer = LLTokenizer(
            (folder / "tokenizer.json").read_text(), eos_token=EOS
        )

    def matcher(self, syntax, must_call=False, **answer):
        added = self.tokenizer.added_tokens
        frame = grammar_frame(syntax, added, must_call=must_call, has_answer=bool(answer))
        request = GenerateInput(sampling_params=answer, grammar_frame=frame)
        params = read_sampling_params(answer, {})
        grammar = asyncio.run(compile_grammar(self._compiler, request, params))
        return LLMatcher(self._grammar_tokenizer, grammar.source, log_level=0)

    def allows(self, matcher, text):
        ids, matcher = self.tokenizer.encode(text), matcher.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def random_reply(self, matcher, seed):
        """Any allowed token may come, but those that close something are favoured."""
        choose, ids, matcher = random.Random(seed), [], matcher.deep_copy()
        closers = self.tokenizer.encode('"') + self.tokenizer.encode("}") + [EOS]
        while not matcher.is_stopped():
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
            closing = [token for token in closers if token in allowed]
            ids.append(
                int(choose.choice(closing if closing and choose.random() < 0.5 else allowed))
            )
            assert matcher.consume_token(ids[-1])
        return self.tokenizer.decode([i for i in ids if i != EOS], skip_special_tokens=False)


@pytest.fixture(scope="module", params=["markers are text", "markers are tokens"])
def checker(request, tmp_path_factory, real_model):
    if request.param == "markers are text":
        return Checker(fetch_metadata(real_model))
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer_with_markers(folder)
    return Checker(folder)


def syntax_of(tool_format, tool=WEATHER, strict=False, **options):
    tools = [Tool(tool, strict)]
    return ReplySyntax(
        tool_format=tool_format, tools=tools, reasoning=REASONING_TAGS["qwen3"], **options
    )


def call(tool_format, name="get_weather", **arguments):
    return tool_format.write(ToolCall("", name, arguments))


@each_format
def test_a_forced_call_fits_its_schema(checker, tool_format):
    matcher = checker.matcher(syntax_of(tool_format), must_call=True)
    good = call(tool_format, city='Os"lo\n<b>', days=3, unit="C")
    assert checker.allows(matcher, good)
    assert checker.allows(matcher, f"<think>\nAny <b>text</b>.\n</think>\n\n{good}")
    for bad in (
        "Hello",
        "<think>Hm.</think>",
        f"{good} Done.",
        call(tool_format, "other", city="Oslo"),
        call(tool_format, days=3),
        call(tool_format, city="Oslo", days="three"),
        call(tool_format, city="Oslo", unit="K"),
        call(tool_format, city="Oslo", invented=1),
    ):
        assert not checker.allows(matcher, bad), bad


@each_format
def test_parallel_calls_are_allowed_only_if_asked(checker, tool_format):
    two = tool_format.write_all([ToolCall("", "get_weather", {"city": "Oslo"})] * 2)
    syntax = syntax_of(tool_format)
    assert checker.allows(checker.matcher(syntax, must_call=True), two)
    assert not checker.allows(checker.matcher(replace(syntax, max_calls=1), must_call=True), two)


@each_format
def test_whatever_the_grammar_allows_is_parsed_as_a_valid_call(checker, tool_format):
    schema = {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
            "at": {"$ref": "#/$defs/Point"},
        },
        "required": ["code", "at"],
        "$defs": {"Point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    }
    syntax = ReplySyntax(
        tool_format=tool_format, tools=[Tool({"name": "f", "parameters": schema})], max_calls=1
    )
    matcher = checker.matcher(syntax, must_call=True)
    for seed in range(3):
        parser = ReplyParser(syntax)
        name, *rest = parser.feed(checker.random_reply(matcher, seed)) + parser.finish(cut=False)
        assert name == ("call", "f") and {kind for kind, _ in rest} == {"arguments"}
        jsonschema.validate(json.loads("".join(text for _, text in rest)), schema)


@each_format
def test_a_strict_tool_leaves_the_choice_free_but_not_the_arguments(checker, tool_format):
    matcher = checker.matcher(syntax_of(tool_format, strict=True))
    good = call(tool_format, city="Oslo")
    for text in ("No need.", "<think>Hm.</think>\nNo need.", good, f"<think>Hm.</think>\n{good}"):
        assert checker.allows(matcher, text), text
    assert not checker.allows(matcher, call(tool_format, town="Oslo"))
    assert not checker.allows(matcher, f"<think>Hm.</think>\n{call(tool_format, town='Oslo')}")


@pytest.mark.parametrize(
    "answer",
    [{"json_schema": NUMBER}, {"regex": r'\{"n": \d\}'}, {"ebnf": r'root ::= "{\"n\": 1}"'}],
    ids=lambda answer: next(iter(answer)),
)
def test_a_schema_leaves_reasoning_free_and_tools_callable(checker, answer):
    matcher = checker.matcher(syntax_of(Hermes()), **answer)
    assert checker.allows(matcher, '{"n": 1}')
    assert checker.allows(matcher, '<think>Hm, {n}.</think>\n\n{"n": 1}')
    assert checker.allows(matcher, call(Hermes(), city="Oslo"))
    assert not checker.allows(matcher, "One.")
    assert not checker.allows(matcher, "<think>Hm.</think>One.")
    opened = checker.matcher(syntax_of(Hermes(), starts_in_reasoning=True), **answer)
    assert checker.allows(opened, 'Hm.</think>{"n": 1}')
    assert not checker.allows(opened, '{"n": 1}')


def test_gemma_4_keeps_its_own_notation_for_nested_and_optional_arguments(checker):
    point = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "boolean"}}}
    properties = {"z": {"type": "string"}, "path": {"type": "array", "items": point}}
    syntax = syntax_of(Gemma4(), {"name": "f", "parameters": {"properties": properties}})
    matcher = checker.matcher(replace(syntax, reasoning=REASONING_TAGS["gemma4"]), must_call=True)
    path = [{"x": 1.5, "y": True}, {"y": False}, {}]
    for arguments in ({}, {"z": "a,b"}, {"path": path}, {"z": "", "path": []}):
        assert checker.allows(matcher, call(Gemma4(), "f", **arguments)), arguments
    assert checker.allows(matcher, f"<|channel>thought\nHm.<channel|>{call(Gemma4(), 'f')}")
    for body in ('{,z:<|"|><|"|>}', "{path:[],}", "{path:[{x:true}]}", "{z:1}"):
        assert not checker.allows(matcher, f"<|tool_call>call:f{body}<tool_call|>"), body


def test_lfm2_keeps_pythons_notation(checker):
    maybe = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    properties = {"on": {"type": "boolean"}, "a b": maybe, "n": {"type": "array"}}
    syntax = syntax_of(Lfm2(), {"name": "f", "parameters": {"properties": properties}})
    matcher = checker.matcher(syntax, must_call=True)
    for body in ("", "on=True", '"a b"=None, n=[1]', 'on=False, "a b"="x"'):
        assert checker.allows(matcher, f"<|tool_call_start|>[f({body})]<|tool_call_end|>"), body
    for body in (", n=[]", "on=None", '"a b"=True', "on=True n=[]"):
        assert not checker.allows(matcher, f"<|tool_call_start|>[f({body})]<|tool_call_end|>"), body


def test_mistral_may_give_a_forced_call_an_id(checker):
    matcher = checker.matcher(syntax_of(Mistral()), must_call=True)
    assert checker.allows(matcher, '[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "A"}')


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(checker):
    listed = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"tags": listed}}}
    matcher = checker.matcher(syntax_of(Hermes(), tool), must_call=True)
    assert checker.allows(matcher, call(Hermes(), "f", tags=["a"]))
    with pytest.raises(RequestError, match="uniqueItems"):
        checker.matcher(syntax_of(Hermes(), tool, strict=True), must_call=True)


NEXT = "<|end|><|start|>assistant"
THOUGHT, PREAMBLE = (
    f"<|channel|>{it}<|message|>Hm, {{n}}.{NEXT}" for it in ("analysis", "commentary")
)
FINAL, CITY = "<|channel|>final<|message|>", '{"city": "Oslo"}'
CALL = f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{CITY}"
CALL_BY_ROLE = f" to=functions.get_weather<|channel|>commentary json<|message|>{CITY}"
TYPED_ANSWER = '<|channel|>final <|constrain|>json<|message|>{"n": 1}'


@pytest.mark.parametrize(
    ("options", "asked", "allowed", "refused"),
    [
        (
            {},
            {"must_call": True},
            [CALL, THOUGHT + CALL, THOUGHT + CALL_BY_ROLE],
            [f"{FINAL}No.", THOUGHT, CALL.replace("city", "town"), CALL.replace("get_", "")],
        ),
        (
            {"strict": True},
            {},
            [f"{THOUGHT}{FINAL}No.", THOUGHT * 2 + PREAMBLE + CALL, CALL_BY_ROLE],
            [THOUGHT + CALL.replace("city", "town"), CALL_BY_ROLE.replace('"Oslo"', "1")],
        ),
        (
            {},
            {"json_schema": NUMBER},
            [f'{FINAL}{{"n": 1}}', THOUGHT + TYPED_ANSWER, THOUGHT + CALL],
            ['{"n": 1}', f"{THOUGHT}{FINAL}One.", PREAMBLE + TYPED_ANSWER],
        ),
        ({"starts_in_answer": True}, {"regex": "a+"}, ["aa"], [f"{FINAL}aa"]),
        ({"starts_in_answer": True}, {"must_call": True}, [NEXT + CALL], [CALL, "aa"]),
    ],
)
def test_harmony_holds_only_the_last_message_to_the_grammar(
    checker, options, asked, allowed, refused
):
    syntax = syntax_of(Harmony(), message_format=Harmony(), **options)
    matcher = checker.matcher(syntax, **asked)
    assert [text for text in allowed + refused if checker.allows(matcher, text)] == allowed
