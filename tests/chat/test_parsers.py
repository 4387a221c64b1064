import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat_samples import WEATHER
from treadle.chat.conversation import Tool, ToolCall, read_arguments
from treadle.chat.formats import (
    Gemma4,
    Granite,
    Hermes,
    Lfm2,
    Llama3,
    Mistral,
    MistralList,
    QwenXml,
)
from treadle.chat.parsers.reply import ReplyParser
from treadle.chat.parsers.syntax import REASONING_TAGS, ReplySyntax

THINK = REASONING_TAGS["qwen3"]
FORMATS = [Hermes(), QwenXml(), Llama3(), Mistral(), MistralList(), Gemma4(), Granite(), Lfm2()]
OSLO = [("call", "get_weather"), ("arguments", '{"city": "Oslo"}')]
ROME = [("call", "get_weather"), ("arguments", '{"city": "Rome"}')]
OSLO_JSON = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
ROME_JSON = OSLO_JSON.replace("Oslo", "Rome")
OSLO_TAGGED = f"<tool_call>\n{OSLO_JSON}\n</tool_call>"
each_format = pytest.mark.parametrize("tool_format", FORMATS, ids=lambda it: type(it).__name__)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def syntax_of(tool_format, tool=WEATHER, **options):
    return ReplySyntax(tool_format=tool_format, tools=[Tool(tool)], reasoning=THINK, **options)


def parse(syntax, chunks, cut=False):
    parser = ReplyParser(syntax)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)]
    joined = []
    for kind, text in pieces + parser.finish(cut=cut):
        if joined and joined[-1][0] == kind != "call":
            joined[-1] = (kind, joined[-1][1] + text)
        else:
            joined.append((kind, text))
    return joined


@pytest.mark.parametrize(
    ("tool_format", "text", "expected"),
    [
        (Hermes(), OSLO_TAGGED, OSLO),
        (Hermes(), f"Let me see.\n{OSLO_TAGGED}\n", [("content", "Let me see."), *OSLO]),
        (Hermes(), f"{OSLO_TAGGED}\r\n<tool_call>{ROME_JSON}</tool_call>", OSLO + ROME),
        (Hermes(), f"<tool_call>[{OSLO_JSON}, {ROME_JSON}]</tool_call>", OSLO + ROME),
        (Hermes(), f"<tool_call>{OSLO_JSON}", OSLO),
        (Hermes(), f"<tool_call>{OSLO_JSON}}}</tool_call>", OSLO),
        (Hermes(), '<tool_call>{"arguments": {"city": "Oslo"}, "name": "get_weather"}', OSLO),
        (
            Hermes(),
            r'<tool_call>{"name": "get_weather", "arguments": "{\"city\": \"Oslo\"}"}',
            OSLO,
        ),
        (Hermes(), '<tool_call>{"name": "f"}</tool_call>', [("call", "f"), ("arguments", "{}")]),
        (
            Hermes(),
            '<tool_call>{"name":"f","arguments":null}',
            [("call", "f"), ("arguments", "{}")],
        ),
        (Hermes(), f"A\n{OSLO_TAGGED}B", [("content", "A"), *OSLO, ("content", "\nB")]),
        (Llama3(), OSLO_JSON.replace("arguments", "parameters"), OSLO),
        (Llama3(), f"<|python_tag|>{OSLO_JSON}; {ROME_JSON};", OSLO + ROME),
        (
            Llama3(),
            '{"type": "function", "name": "get_weather", "parameters": {"city": "Oslo"}}',
            OSLO,
        ),
        (Mistral(), f"[TOOL_CALLS] [{OSLO_JSON}, {ROME_JSON}]", OSLO + ROME),
        (Mistral(), '[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', OSLO),
        (Mistral(), 'So.[TOOL_CALLS]get_weather{"city": "Oslo"}', [("content", "So."), *OSLO]),
        (Granite(), f"<|tool_call|>[{OSLO_JSON}, {ROME_JSON}]", OSLO + ROME),
        (
            Lfm2(),
            "<|tool_call_start|>[get_weather(city='Oslo'), get_weather('Rome'),]",
            OSLO + ROME,
        ),
        (Lfm2(), f"<|tool_call_start|>[{OSLO_JSON}]<|tool_call_end|>", OSLO),
        (Lfm2(), '[get_weather(city="Oslo")]', OSLO),
        (
            Lfm2(),
            "<|tool_call_start|>[f(a=None, b=(1, True), c='it's'), g()]<|tool_call_end|>So.",
            [
                *[("call", "f"), ("arguments", '{"a": null, "b": [1, true], "c": "it\'s"}')],
                *[("call", "g"), ("arguments", "{}"), ("content", "So.")],
            ],
        ),
        (Hermes(), "<think>\nHm.\n</think>\n\n  x", [("reasoning", "Hm."), ("content", "  x")]),
        (Hermes(), "\n<think></think> Yes.", [("content", "Yes.")]),
        (Hermes(), f"<think>Hm. {OSLO_TAGGED}", [("reasoning", "Hm."), *OSLO]),
        (Llama3(), f"<think>Hm.</think>\n{OSLO_JSON}", [("reasoning", "Hm."), *OSLO]),
    ],
)
def test_replies_as_models_write_them(tool_format, text, expected):
    assert parse(syntax_of(tool_format), [text]) == expected
    assert parse(syntax_of(tool_format), text) == expected


@each_format
@pytest.mark.parametrize(
    "text",
    [
        "  Plain text, a < b.\n\n",
        "It ends in <tool",
        "<thin ice",
        "Write <tool_call> or [TOOL_CALLS] to call, and <think> to think.",
        '{"name": "Ada", "age": 36}',
        '{"answer": [1, 2]}',
        "[1, 2]",
    ],
)
def test_text_that_is_no_markup_comes_out_whole(tool_format, text):
    assert parse(syntax_of(tool_format), text) == [("content", text)]


def test_gemma_4_thinks_in_a_channel_and_then_calls():
    syntax = replace(syntax_of(Gemma4()), reasoning=REASONING_TAGS["gemma4"])
    call = '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|>'
    text = f"<|channel>thought\nHm.\n<channel|>{call}{call.replace('Oslo', 'Rome')}"
    assert parse(syntax, text) == [("reasoning", "Hm."), *OSLO, *ROME]
    assert parse(syntax, "<|channel>thought\n<channel|>Yes.") == [("content", "Yes.")]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        ('{a:<|"|>x:{y},"z"\\n\n<|"|>,b:<|"|><|"|>}', {"a": 'x:{y},"z"\\n\n', "b": ""}),
        ("{a:-1.5e3,b:true,c:None,d:007}", {"a": -1500, "b": True, "c": None, "d": "007"}),
        ('{a:[{b:[]},[1,<|"|>2<|"|>]],c:{}}', {"a": [{"b": []}, [1, "2"]], "c": {}}),
        (
            '{<|"|>a:b<|"|>:1, "c": "d\\"" , my key : Oslo,}',
            {"a:b": 1, "c": 'd"', "my key": "Oslo"},
        ),
        ("{a:,b:[1", {"a": None, "b": [1]}),
    ],
)
def test_gemma_4_arguments_become_json(written, arguments):
    [call, (_, text)] = parse(syntax_of(Gemma4()), f"<|tool_call>call:a.b:c{written}<tool_call|>")
    assert (call, json.loads(text)) == (("call", "a.b:c"), arguments)


@quick
@given(st.lists(st.sampled_from([*'{}[]",:\\ a1', '<|"|>', "<tool_call|>", "a:"]), max_size=20))
def test_whatever_gemma_4_writes_as_arguments_becomes_an_object(fragments):
    text, syntax = "<|tool_call>call:f{" + "".join(fragments), syntax_of(Gemma4())
    assert isinstance(json.loads(parse(syntax, text)[1][1]), dict)
    for cut in (False, True):
        assert parse(syntax, text, cut) == parse(syntax, [text], cut)


def test_the_prompt_may_have_opened_the_reasoning():
    syntax = syntax_of(Hermes(), starts_in_reasoning=True)
    assert parse(syntax, "Hm.</think>Yes") == [("reasoning", "Hm."), ("content", "Yes")]
    assert parse(syntax, "<think>Hm.</think>Yes") == [("reasoning", "Hm."), ("content", "Yes")]


def test_only_the_first_call_is_kept_without_parallel_calls():
    text = f"{OSLO_TAGGED}<tool_call>{ROME_JSON}</tool_call>"
    assert parse(syntax_of(Hermes(), max_calls=1), text) == OSLO


@each_format
def test_arguments_stream_before_the_call_ends(tool_format):
    text = tool_format.write(ToolCall("", "get_weather", {"city": "Llanfairpwll"}))
    pieces = ReplyParser(syntax_of(tool_format)).feed(text[: text.index("pwll")])
    assert "".join(text for _, text in pieces) == 'get_weather{"city": "Llanfair'


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '  "a"\n\n', '  "a"\n\n'),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
    ],
)
def test_the_schema_gives_xml_values_their_types(schema, written, value):
    tool = {"name": "f", "parameters": {"properties": {"key": schema}}}
    text = QwenXml().write(ToolCall("", "f", {"key": written}))
    [_, (_, arguments)] = parse(syntax_of(QwenXml(), tool), text)
    assert json.loads(arguments) == {"key": value}


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"),
    *("[ARGS]", "<function=get_weather>", "</function>", "<parameter=city>", "<parameter=days>"),
    *("</parameter>", '{"name": "get_weather"', ', "arguments": ', '"parameters":', "get_weather"),
    *(OSLO_JSON, OSLO_TAGGED, "<tool_call><function=get_weather>", "<tool", "</", "null", "7"),
    *("<|tool_call>", "<|tool_call>call:get_weather{", "<tool_call|>", "city:"),
    *("<|tool_call|>", "<|tool_call_start|>[", "<|tool_call_end|>", "get_weather(city=", ")"),
    *'{}[]",:;\\< \n\té😀a',
]


@each_format
@quick
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.randoms(), st.booleans(), st.booleans()
)
def test_any_split_parses_alike(tool_format, fragments, random, cut, in_reasoning):
    text, syntax = "".join(fragments), syntax_of(tool_format, starts_in_reasoning=in_reasoning)
    edges = [0, *sorted(random.choices(range(len(text) + 1), k=4)), len(text)]
    whole = parse(syntax, [text], cut)
    assert parse(syntax, text, cut) == whole
    assert parse(syntax, map(text.__getitem__, map(slice, edges, edges[1:])), cut) == whole


AWKWARD_TEXT = st.lists(st.sampled_from([f for f in FRAGMENTS if f != "</parameter>"]), max_size=8)


@each_format
@settings(quick, max_examples=50)
@given(
    st.lists(
        st.fixed_dictionaries({"city": AWKWARD_TEXT.map("".join), "days": st.integers()}),
        min_size=1,
        max_size=3,
    )
)
def test_written_calls_are_read_back(tool_format, calls):
    text = tool_format.write_all([ToolCall("", "get_weather", arguments) for arguments in calls])
    pieces = parse(syntax_of(tool_format), text)
    assert pieces[::2] == [("call", "get_weather")] * len(calls)
    assert [json.loads(text) for _, text in pieces[1::2]] == calls


@each_format
def test_a_cut_reply_is_a_prefix_of_the_whole_and_shows_no_markup(tool_format):
    call = tool_format.write(ToolCall("", "get_weather", {"city": 'O"slo', "days": 12}))
    text = f"<think>Hm.</think>\n{call}{tool_format.separator}{call}"
    whole = parse(syntax_of(tool_format), [text])
    for length in range(len(text)):
        *complete, (kind, last) = parse(syntax_of(tool_format), text[:length], cut=True) or [
            ("reasoning", "")
        ]
        assert complete == whole[: len(complete)]
        assert kind == whole[len(complete)][0] and whole[len(complete)][1].startswith(last)


def test_a_call_in_the_reasoning_stays_there_under_a_grammar():
    syntax = replace(syntax_of(Hermes()), calls_in_reasoning=False)
    assert parse(syntax, f"<think>{OSLO_TAGGED}</think>") == [("reasoning", OSLO_TAGGED)]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"a": 1, "b": "unfini', {"a": 1}),
        ("", {}),
        ("[1]", {}),
        ("{oops}", {}),
        ('{"a": NaN}', {}),
    ],
)
def test_broken_arguments_still_give_an_object(text, arguments):
    assert read_arguments(text) == arguments
