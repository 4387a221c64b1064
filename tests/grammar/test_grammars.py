"""A grammar from its request field to the runner's masks, under a sampler that picks at random."""

import asyncio
import json
import random
import re
import socket

import jsonschema
import numpy as np
import pytest

from tests.servers import REAL_MODEL, wait_until
from treadle import limits
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.frontend.constraints import compile_grammar
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.validation import read_sampling_params
from treadle.grammar.compiler import GrammarCompiler
from treadle.grammar.masks import Grammars
from treadle.messages import Sampling, TokenizedRequest
from treadle.text.tokenizer import Tokenizer

VOCAB_SIZE, EOS = 49160, [2, 0]  # a little more than the tokenizer has, as is common
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


class Parts:
    def __init__(self):
        folder = fetch_metadata(REAL_MODEL)
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(self.tokenizer.added_tokens, VOCAB_SIZE)
        self.grammars = Grammars(folder, VOCAB_SIZE, EOS)

    def compile(self, frame=None, **params):
        request = GenerateInput(sampling_params=params, grammar_frame=frame)
        checked = read_sampling_params(params, {})
        return asyncio.run(compile_grammar(self.compiler, request, checked))

    def start(self, **params):
        sampling = Sampling(max_new_tokens=1, grammar=self.compile(**params))
        self.grammars.remove("k")
        self.grammars.add(
            TokenizedRequest(key="k", rid="", reply_to="", input_ids=[1], sampling=sampling)
        )
        wait_until(lambda: self.grammars.is_ready("k"))

    def accept(self, token_id):
        self.grammars.advance({"k": [token_id]})
        return self.grammars.is_finished("k")

    def allowed(self):
        mask = np.frombuffer(self.grammars.mask("k"), np.uint8)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()

    def force(self, text):
        for token_id in self.tokenizer.encode(text):
            assert token_id in self.allowed(), self.tokenizer.token_text(token_id)
            finished = self.accept(token_id)
        return finished

    def finish(self, choose):
        ids = []
        for _ in range(1000):
            ids.append(choose(self.allowed()))
            if self.accept(ids[-1]):
                return self.tokenizer.decode(ids)
        raise AssertionError(f"no end to {self.tokenizer.decode(ids)!r}")


@pytest.fixture(scope="module")
def parts():
    return Parts()


@pytest.mark.parametrize("seed", range(4))
def test_any_choice_gives_valid_output(parts, seed):
    choose = random.Random(seed).choice
    parts.start(json_schema=json.dumps(SCHEMA) if seed % 2 else SCHEMA)
    jsonschema.validate(json.loads(parts.finish(choose)), SCHEMA)
    parts.start(regex=r"[a-f]{3}/[0-9]{2}")
    assert re.fullmatch(r"[a-f]{3}/\d\d", parts.finish(choose))
    parts.start(ebnf='\ufeffroot ::= word "!"\r\nword ::= "yes" | "no"\r\n')
    assert parts.finish(choose) in ("yes!", "no!")
    parts.start(lark='start: "<b>" ("x" | "y") "</b>"')
    assert parts.finish(choose) in ("<b>x</b>", "<b>y</b>")


def test_a_model_that_loves_white_space_still_ends(parts):
    def choose(allowed):
        blank = [i for i in allowed[:400] if parts.tokenizer.token_bytes(i).isspace()]
        return blank[0] if blank else allowed[-1]

    parts.start(json_schema=SCHEMA)
    jsonschema.validate(json.loads(parts.finish(choose)), SCHEMA)


@pytest.mark.parametrize("indent", [None, 2, 4])
def test_usual_layouts_of_json_are_allowed(parts, indent):
    parts.start(json_schema=SCHEMA)
    assert parts.force(json.dumps({"name": "Al", "age": 3, "tags": ["a", "a"]}, indent=indent))


def test_every_eos_id_may_end_a_complete_output_only(parts):
    parts.start(regex="a+")
    assert not set(EOS) & set(parts.allowed())
    assert not parts.force("a")
    assert set(EOS) <= set(parts.allowed())
    assert parts.accept(EOS[1])


@pytest.mark.parametrize("marker", ["</think>", "<empty_output>"], ids=["text", "token"])
def test_text_is_free_until_the_marker(parts, marker):
    parts.start(json_schema=SCHEMA, grammar_after=marker)
    parts.force("Hmm, {not json}\n")
    assert len(parts.allowed()) > 40_000 and not set(EOS) & set(parts.allowed())
    parts.force(f"so{marker}\n\n")
    jsonschema.validate(json.loads(parts.finish(random.Random(0).choice)), SCHEMA)


def test_a_structural_tag_constrains_what_follows_its_trigger(parts):
    structure = {"begin": "<fn=f>", "schema": {"enum": [7]}, "end": "</fn>"}
    parts.start(structural_tag={"structures": [structure], "triggers": ["<fn="]})
    parts.force("free text <fn=f>")
    assert {parts.tokenizer.token_text(i).strip() for i in parts.allowed()} <= {"7", ""}


@pytest.mark.parametrize(
    ("field", "params"),
    [
        ("json_schema", {"json_schema": {"type": "object", "properties": {"a": "string"}}}),
        ("json_schema", {"json_schema": {"type": "string", "pattern": "("}}),
        ("json_schema", {"json_schema": {"$ref": "#/nowhere"}}),
        ("json_schema", {"json_schema": "{not json"}),
        ("json_schema", {"json_schema": "[" * 5000}),
        ("json_schema", {"json_schema": '{"const": NaN}'}),
        ("json_schema", {"json_schema": "false"}),
        ("json_schema", {"json_schema": 5}),
        ("json_schema", {"json_schema": {"type": "nope"}, "frame": 'start: "a" @answer'}),
        ("grammar_frame", {"frame": "start: missing"}),
        ("regex", {"regex": "(?=a)b"}),
        ("regex", {"regex": ""}),
        ("regex", {"regex": "a" * (limits.MAX_GRAMMAR_CHARS + 1)}),
        ("regex", {"regex": "a", "json_schema": "{}"}),
        ("ebnf", {"ebnf": "root ::= missing"}),
        ("lark", {"lark": "start: <no_such_token>"}),
        ("structural_tag", {"structural_tag": '{"structures": [{}]}'}),
        ("grammar_after", {"grammar_after": "</think>"}),
    ],
)
def test_a_bad_grammar_is_refused_by_name(parts, field, params):
    with pytest.raises(RequestError) as refusal:
        parts.compile(**params)
    assert (refusal.value.param, refusal.value.status) == (field, 400)
    assert "\n" not in refusal.value.message


def test_a_schema_that_overflows_the_stack_is_refused(parts):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    with pytest.raises(RequestError, match="json_schema is too large or too deeply nested"):
        parts.compile(json_schema={"$ref": "#/$defs/d0", "$defs": links | {"d20000": {}}})


def test_without_free_memory_a_large_schema_compiles_and_a_huge_regex_does_not(parts, monkeypatch):
    monkeypatch.setattr("treadle.grammar.compiler.available_memory", lambda: 0)
    assert parts.compile(
        json_schema={"properties": {f"p{i}": {"type": "string"} for i in range(1000)}}
    )
    with pytest.raises(RequestError, match=r"regex is too large .* in 32 MiB"):
        parts.compile(regex="((a{1000}){1000}){1000}")


def test_a_slow_grammar_is_ended(parts, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GRAMMAR_SECONDS", 1)
    with pytest.raises(RequestError, match="regex takes more than 1 s to compile"):
        parts.compile(regex="a?" * 100_000)


def test_a_schema_makes_the_server_fetch_nothing(parts):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(RequestError, match="json_schema is not valid"):
            parts.compile(json_schema={"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/"})
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_forbidden_token_fails_its_request(parts):
    parts.start(regex="a")
    with pytest.raises(RequestError, match="cannot be followed"):
        parts.accept(parts.tokenizer.encode("b")[0])
