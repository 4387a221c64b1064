"""Tool calls as models really write them, after public reports on other servers."""

import json
import random
import re

import pytest

from tests.chat.test_parsers import each_format, parse
from treadle.chat.conversation import Tool, ToolCall, read_arguments
from treadle.chat.formats import Gemma4, Hermes, Lfm2, Llama3, Mistral, MistralList, QwenXml
from treadle.chat.parsers.reply import ReplyParser
from treadle.chat.parsers.scanner import Scanner
from treadle.chat.parsers.syntax import ASSUMED_TAGS, REASONING_TAGS, ReplySyntax

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STRINGS = {"type": "array", "items": STRING}
PROPERTIES = {"a": STRING, "n": INTEGER, "tags": STRINGS, "on": {"type": "boolean"}}
Q = '<|"|>'
CALL = '{"name": "f", "arguments": {"a": "x", "n": 1}}'
XML = "<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>"
GEMMA = f"call:f{{a:{Q}x{Q},n:1}}"
F = ("f", {"a": "x", "n": 1})


def syntax_of(tool_format, parameters=None, strict=False, **options):
    tool = Tool({"name": "f", "parameters": parameters or {"properties": PROPERTIES}}, strict)
    tags = REASONING_TAGS["gemma4" if isinstance(tool_format, Gemma4) else "qwen3"]
    return ReplySyntax(tool_format=tool_format, tools=[tool], reasoning=tags, **options)


def read(syntax, text):
    """Content as strings, reasoning in lists, and calls as pairs. Streaming must not matter."""
    pieces, items = parse(syntax, [text]), []
    assert parse(syntax, text) == pieces
    for kind, piece in pieces:
        if kind == "arguments":
            assert json.loads(piece) == read_arguments(piece)
            items[-1] = (items[-1], json.loads(piece))
        else:
            items.append([piece] if kind == "reasoning" else piece)
    return items


SPELLINGS = {
    Hermes: [
        CALL,
        f"```json\n{CALL}\n```",
        f"<tools>\n{CALL}\n</tools>",
        f"{CALL}\n</tool_call>",
        f"```xml\n<tool_call>\n{CALL}\n</tool_call>\n```",
        f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>",
        f"<tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n</tool_call>",
        f"<tool_call>\n{CALL}\n<tool_call>",
        f"<tool_call>{CALL[:-1]}</tool_call>",
        f"<tool_call>{CALL[:-2]}\n</tool_call>",
        f'<tool_call>{CALL}"]\n</tool_call>',
        f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>',
        '<tool_call>{{"name": "f", "arguments": {{"a": "x", "n": 1}}}}</tool_call>',
        "<tool_call>{'name': 'f', 'arguments': {'a': 'x', 'n': 1,},}</tool_call>",
        '<tool_call>{name: f, args: {a: "x", n: "1"}}</tool_call>',
        '<tool_call>{"name": "f", "a": "x", "n": 1}</tool_call>',
        '<tool_call>{"why": [], "arguments": {"a": "x", "n": "1"}, "name": "functions.f"}',
        '<tool_call>{"name": "f", "arguments": "{\'a\': \'x\', \'n\': 1}"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": "{"a": "x", "n": 1}"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [{"a": "x"\n"n": 1.0}]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": "x", // why\n"n": 1 // too\n}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": 1, "a": "x}}\n</tool_call>',
        '<tool_call>f\n{"a": “x”, "n": 1}</tool_call>',
        '<tool_call>f("x", n=1)</tool_call>',
    ],
    QwenXml: [
        XML,
        f"{XML}\n</tool_call>",
        f"<tool_call>{XML}</function></tool_call>",
        XML.replace("\n", "\r\n"),
        XML.replace("\n", ""),
        f"<tool_call>\n{XML[1:]}\n</tool_call>",
        XML.replace("</parameter>\n", ""),
        XML.replace("</parameter>", "").replace("\n", ""),
        XML.replace("</parameter>", "</parameter>\n</parameter>"),
        XML.replace("</parameter>", "</a>", 1),
        XML.replace("</parameter>", "</parameter", 1),
        XML.replace("</parameter>", "</parameter>>", 1),
        XML.replace("\n</function>", ""),
        XML.replace("</parameter>\n</function>", "</tool_call>"),
        XML.replace("=f", '="f"').replace("=a", "='a'"),
        XML.replace("=f", ' name="f"').replace("=a", ' name="a"'),
        XML.replace("=f>", "=f").replace("=n>", "=n"),
        '<tool_call><function=f>{"a": "x", "n": 1}</function></tool_call>',
    ],
    Llama3: [
        '<function=f>{"a": "x", "n": 1}</function>',
        '<function=f{"a": "x", "n": 1}></function>',
        '{"name": "f", "parameters": {"a": "x", "n": "1"}',
        '{"function": "f", "parameters": {"a": "x", "n": 1}}}',
        f"```\n{CALL}\n```",
        "[f(a='x', n=1)]",
        '<|python_tag|>f.call(a="x", n=1)',
    ],
    Mistral: [
        f"[{CALL}]",
        f"[TOOL_CALLS]{CALL}",
        f"[TOOL_CALLS][TOOL_CALLS][{CALL},",
        'f[ARGS]{"a": "x", "n": 1}',
        "[TOOL_CALLS] \"f\" [ARGS] {'a': 'x', 'n': 1}}",
        '[TOOL_CALLS]f(a="x", n=1)',
        '[TOOL_CALLS]f: {"a": "x", "n": 1}',
    ],
    Gemma4: [
        GEMMA,
        f"{GEMMA}<tool_call|><tool_call|><|tool_response>",
        f"<|tool_call>{GEMMA[:-1]}<tool_call|>",
        f"<|tool_call>{GEMMA[4:]}<tool_call|>",
        f"<|tool_call>{GEMMA[5:]}<tool_call|>",
        f"<|tool_call>{CALL}<tool_call|>",
        *(
            f"<|tool_call>call:{body}<tool_call|>"
            for body in (
                f"f(a:{Q}x{Q},n:1)",
                f"f(a={Q}x{Q}, n=1}}",
                "f({a: 'x', n: 1})",
                "f{a:`x`,n:1}",
                ' default_api:f {"a"="x", n:1}',
                f"f{{a:x{Q},n:{Q}1{Q}}}",
                f"f{{a:'x'{Q},n:1)",
                f"f{{a:{Q}x,n:{Q}1{Q}}}",
                f"f{{n:1,a:{Q}x}}",
                f'f{{n:1,a:{Q}x"}}',
            )
        ),
    ],
}
each_spelling = pytest.mark.parametrize(
    ("tool_format", "text"), [(kind(), text) for kind in SPELLINGS for text in SPELLINGS[kind]]
)


@each_spelling
def test_a_loose_spelling_is_the_call(tool_format, text):
    syntax = syntax_of(tool_format)
    assert read(syntax, text) == [F]
    clean = tool_format.write(ToolCall("", *F))
    assert read(syntax, f"{clean}\n{text}") == [F, F]
    if not text.startswith("```") or "<tool_call>" in text:
        assert read(syntax, f"Sure.\n{text}") == ["Sure.", F]


@each_spelling
def test_every_cut_of_a_loose_spelling_streams_alike_and_shows_no_marker(tool_format, text):
    syntax = syntax_of(tool_format)
    for length in range(len(text)):
        pieces = parse(syntax, [text[:length]], cut=True)
        assert parse(syntax, [text[: length // 2], text[length // 2 : length]], cut=True) == pieces
        shown = "".join(piece for kind, piece in pieces if kind == "content")
        assert not any(marker in shown for marker in (*syntax.markers, "<function", "<param"))


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a\nb\t\x01"', "a\nb\t\x01"),
        (r'"C:\users \d+ it\'s \u00e9 \ud83d\ude00 \ud83d"', "C:\\users \\d+ it's é 😀 \ufffd"),
        ('"say "hi", then print("a", end="")"', 'say "hi", then print("a", end="")'),
        ('"d = {"k": "v"}\nd["k"]"', 'd = {"k": "v"}\nd["k"]'),
        ("'it's'", "it's"),
        ('"""two\nlines"""', "two\nlines"),
        ('"}}</tool_call> \\"<tool_call>"', '}}</tool_call> "<tool_call>'),
        ("12.50", "12.50"),
        ("{'k': [True, None]}", '{"k": [true, null]}'),
        (f"Paris, France (EU){Q}", "Paris, France (EU)"),
    ],
)
def test_a_loose_string_keeps_its_text(written, value):
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {written}, "n": 1}}}}</tool_call>'
    assert read(syntax_of(Hermes()), text) == [("f", {"a": value, "n": 1})]


@each_format
@pytest.mark.parametrize(
    "value",
    [
        f"Call it so:\n<tool_call>\n{XML.replace('=n', '=m')}\n</tool_call>\nThat is all.",
        "Close with </parameter> and </function>.",
        "Use <parameter=n> or <parameter=m>1</parameter>",
        "<a>\n</a>",
        "#include <functional>\n</tool_call> <parameter=n>\n",
        "</think> }<tool_call|> [TOOL_CALLS] x,n:",
    ],
)
def test_a_string_may_hold_markup(tool_format, value):
    arguments = {"a": value, "n": 1}
    text = tool_format.write(ToolCall("", "f", arguments))
    assert read(syntax_of(tool_format), text + text) == [("f", arguments)] * 2


def test_an_unclosed_parameter_leaves_later_calls_and_prose_alone():
    call = (
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=new>\n2\n</function>\n</tool_call>"
    )
    expected = ("f", {"a": "x", "new": 2})
    assert read(syntax_of(QwenXml()), f"{call}\n{XML}\n{call}Done.")[:3] == [expected, F, expected]
    assert read(syntax_of(QwenXml()), call * 40) == [expected] * 40
    assert read(syntax_of(QwenXml()), f"{call}Done.") == [expected, "Done."]


POINT = {"type": "object", "properties": {"x": INTEGER, "id": STRING}}


@each_format
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRINGS, "['x', 'y']", ["x", "y"]),
        (STRINGS, "[x, 2]", ["x", "2"]),
        (STRINGS, "x", ["x"]),
        ({"type": "ARRAY", "items": {"type": "Integer"}}, "('1', 2.0)", [1, 2]),
        ({"prefixItems": [STRING, INTEGER]}, "[1, '2']", ["1", 2]),
        ({"$ref": "#/$defs/Point"}, "{'x': '1', 'id': 2}", {"x": 1, "id": "2"}),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"$ref": "#/properties/key/x/0", "x": [STRING]}, "7", "7"),
        ({"allOf": [{"type": ["string", "integer"]}, INTEGER]}, "007", 7),
        ({"oneOf": [{"type": "null"}, POINT]}, '{"x": "1"}', {"x": 1}),
        ({"type": "object", "additionalProperties": INTEGER}, '{"k": "1"}', {"k": 1}),
        ({"const": "7"}, "7", "7"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["None", "1", 2, None]}, "None", "None"),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"type": "bool"}, "FALSE", False),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"anyOf": [STRING, STRINGS]}, "[INFO]", "[INFO]"),
        ({"type": 5, "anyOf": {}, "$ref": []}, "x", "x"),
    ],
)
def test_a_value_has_the_type_that_its_schema_gives(tool_format, schema, written, value):
    definitions = {"Point": POINT, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}], **INTEGER}}
    syntax = syntax_of(tool_format, {"properties": {"key": schema}, "$defs": definitions})
    [(_, arguments)] = read(syntax, tool_format.write(ToolCall("", "f", {"key": written})))
    assert json.dumps(arguments) == json.dumps({"key": value})


@each_format
@pytest.mark.parametrize("schema", [{}, {"type": ["string", "null"]}, {"$ref": "#/$defs/Text"}])
def test_a_long_string_streams_however_its_type_is_given(tool_format, schema):
    syntax = syntax_of(tool_format, {"properties": {"a": schema}, "$defs": {"Text": STRING}})
    text = tool_format.write(ToolCall("", "f", {"a": "if (a < b) {c, d}\n" * 9 + "end!"}))
    assert ReplyParser(syntax).feed(text[: text.index("!")])[-1].text.endswith("end")


@each_format
@pytest.mark.parametrize(
    "text",
    [
        "Use <function=g>\n<parameter=a>\nx\n</parameter>\n</function> there.",
        "The tag <function=f> opens a call, and `<function=f></function>` is one.",
        'So:\n```xml\n<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>\n```\n',
        f"For example:\n```json\n{CALL}\n```",
        '{"name": "g", "arguments": {}}\ncall:g{a:1}\n[g(a=1)]\nf(a=1)\nf is a letter.',
        '{"name": "f", "description": "A tool.", "parameters": {}}',
        "It ends at `</think>`, the </think> tag, as in <think>Hm.</think>.",
        "```\n[f]\n```",
        'Write <tool_call>{"name": "g"}</tool_call> or [TOOL_CALLS]g[ARGS]{} for that.',
    ],
)
def test_what_only_resembles_a_call_stays_prose(tool_format, text):
    assert read(syntax_of(tool_format), text) == [text]


@pytest.mark.parametrize(
    ("tool_format", "text", "expected"),
    [
        (Hermes(), "</think>\n\nYes.", ["Yes."]),
        (Hermes(), 'So. <tool_call>{"name": "g"}</tool_call>', ["So.", ("g", {})]),
        (Hermes(), "<think>\n<think>A</think>\n</think>\nYes.", [["A"], "Yes."]),
        (Hermes(), "<think>A</think>\n<think> B</think>Yes.", [["A B"], "Yes."]),
        (Hermes(), "Yes.\n</think>\n<tool_call>\n</tool_call>", ["Yes."]),
        (Gemma4(), "<channel|>Yes. <channel|>", ["Yes."]),
        (Gemma4(), "So.<|channel>thought\nA<channel|> Yes.", ["So.", ["A"], " Yes."]),
        (Gemma4(), "<|channel>thought\n<|channel>thought\nA<channel|><channel|>B", [["A"], "B"]),
        (Gemma4(), f"<|channel>thought\nA<channel|>{GEMMA}", [["A"], F]),
        (Gemma4(), f"So. {GEMMA}<tool_call|>", ["So.", F]),
        (Gemma4(), f"<|tool_call>{GEMMA}{GEMMA}<tool_call|>", [F, F]),
        (Gemma4(), "<|tool_call>call:f now<tool_call|>", [("f", {})]),
        (Gemma4(), "<|tool_call>call:f<tool_call|>", [("f", {})]),
        (Gemma4(), f"<|tool_call>Oh{Q}.<tool_call|>", ["Oh."]),
    ],
)
def test_stray_tags_stay_out_of_the_content(tool_format, text, expected):
    assert read(syntax_of(tool_format), text) == expected


@each_format
def test_prose_that_is_cut_off_loses_nothing(tool_format):
    text = "A basic call\ncall f\n```py\nf(1)"
    for length in range(1, len(text)):
        assert parse(syntax_of(tool_format), text[:length], True) == [("content", text[:length])]


def test_nothing_is_repaired_where_a_grammar_vouches_for_the_reply():
    exact = syntax_of(QwenXml(), is_exact=True)
    for answer in (CALL, '{"a": "x</think><tool_call></tool_call>"}'):
        assert read(exact, answer) == [answer]
    strict, value = syntax_of(QwenXml(), strict=True), "x\n<parameter=n>\n1"
    assert read(strict, XML) == [XML]
    assert read(strict, QwenXml().write(ToolCall("", "f", {"a": value}))) == [("f", {"a": value})]


@pytest.mark.parametrize("tags", [ASSUMED_TAGS, REASONING_TAGS["qwen3"]])
def test_a_reply_without_reasoning_is_left_as_it_was(tags):
    syntax, text = ReplySyntax(reasoning=tags), " \n <th> a <think> b \n"
    assert read(syntax, "\n<think>\nHm.\n</think>\n\nYes.") == [["Hm."], "Yes."]
    assert read(syntax, text) == [text]
    for length in (1, 3, 4, 6, 11, len(text)):
        assert parse(syntax, text[:length], cut=True) == [("content", text[:length])]
    assert read(ReplySyntax(reasoning=ASSUMED_TAGS), "a\n</think>") == ["a\n</think>"]


DEBRIS = [
    *"{}[]()\"',:=\\ \n<>`#é",
    *("\\u", "\\ud83d", "//", "```", "null", "1e", "a:", "tags", "f", "call:", Q),
    *("<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", "[TOOL_CALLS]", "[ARGS]"),
    *("<function=f>", "</function>", "<parameter=a>", "<parameter=tags>", "</parameter>", "</a>"),
    *("<think>", "</think>", "<|channel>", "<channel|>", "<|python_tag|>"),
]


@pytest.mark.parametrize("kind", SPELLINGS)
def test_whatever_is_done_to_a_call_its_arguments_are_json(kind):
    choose, syntax, calls = random.Random(0), syntax_of(kind()), 0
    for _ in range(300):
        tokens = re.findall(r"(?s)<[^<>]*>|.", "\n".join(choose.choices(SPELLINGS[kind], k=2)))
        for _ in range(choose.randrange(6)):
            at = choose.randrange(len(tokens))
            tokens[at : at + choose.randrange(3)] = [choose.choice(DEBRIS)]
        text = "".join(tokens)
        items = read(syntax, text)
        calls += sum(isinstance(item, tuple) for item in items)
        shown = "".join(item for item in items if isinstance(item, str))
        assert not any("|" in marker and marker in shown for marker in syntax.markers)
        text = text[: choose.randrange(len(text))]
        assert parse(syntax, text, cut=True) == parse(syntax, [text], cut=True)
    assert calls > 300


def random_json(choose, depth):
    if depth and (kind := choose.randrange(4)) < 2:
        items = [random_json(choose, depth - 1) for _ in range(choose.randrange(4))]
        return items if kind else {str(random_json(choose, 0)): item for item in items}
    text = "".join(choose.choices(DEBRIS, k=choose.randrange(6)))
    return choose.choice([text, text, text, None, True, -7, 2**70, 1.0, 1e-9])


@pytest.mark.parametrize("tool_format", [Hermes(), Llama3(), MistralList()])
def test_valid_json_and_python_literals_are_never_repaired(tool_format):
    choose, syntax = random.Random(0), syntax_of(tool_format)
    for _ in range(200):
        arguments = {"x": random_json(choose, 3), "y": random_json(choose, 1)}
        call = {"name": "f", "arguments": arguments}
        text = choose.choice([json.dumps(call), json.dumps(call, indent=1), repr(call)])
        assert json.dumps(read(syntax, tool_format.opener + text)) == json.dumps([("f", arguments)])


@pytest.mark.parametrize(
    ("tool_format", "head", "unit"),
    [
        (Hermes(), "", '{"arguments": [\n'),
        (Hermes(), "", '<tool_call>{"arguments": “'),
        (Hermes(), '<tool_call>f{"a": ', "[("),
        (Hermes(), '<tool_call>f{"a": "', '" }</tool_call'),
        (Hermes(), "<tool_call>f{a: ", "x ) "),
        (QwenXml(), "", "<function=f>\n<parameter=a>\nx\n</function>\n"),
        (QwenXml(), "<function=f>\n<parameter=a>\n", "\n<parameter=a>\n"),
        (Gemma4(), f"<|tool_call>call:f{{a:{Q}", ", }"),
        (Lfm2(), "", "<|tool_call_start|>[f(a='"),
        (Lfm2(), "<|tool_call_start|>[", "f(a=1), "),
    ],
)
def test_work_grows_no_faster_than_the_reply(tool_format, head, unit, monkeypatch):
    taken, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda *args: taken.append(take(*args)) or taken[-1])

    def work(count):
        taken.clear()
        parse(syntax_of(tool_format), [head, *[unit] * count])
        return sum(map(len, taken))

    assert work(800) < 6 * work(200)
