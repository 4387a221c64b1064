"""gpt-oss's replies as the parser reads them, and its prompts from the published template."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.test_parsers import OSLO, ROME, parse, quick
from tests.chat_samples import HARMONY_MARKERS, WEATHER, write_tokenizer_with_markers
from tests.llama_cpp_files import llama_cpp_files
from treadle.args.server_args import ServerArgs
from treadle.chat.conversation import Chat, Message, Tool, ToolCall
from treadle.chat.formats import Harmony
from treadle.chat.parsers.scanner import Scanner
from treadle.chat.parsers.syntax import ReplySyntax
from treadle.chat.templates import TemplateManager
from treadle.errors import ConfigError
from treadle.text.tokenizer import Tokenizer

HARMONY, TOOLS, USER = Harmony(), [Tool(WEATHER)], Message("user", "Hi")
SYNTAX = ReplySyntax(
    message_format=HARMONY, reasoning=HARMONY.reasoning_tags, tool_format=HARMONY, tools=TOOLS
)
NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
TO, BODY = " to=functions.get_weather", '<|message|>{"city": "Oslo"}'
CALL = f"<|channel|>commentary{TO} <|constrain|>json{BODY}"
THOUGHT, HM, YES = f"{ANALYSIS}Hm.{NEXT}", ("reasoning", "Hm."), ("content", "Yes.")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes.", [HM, YES]),
        (f"<|start|>assistant{FINAL}Yes.<|return|>", [YES]),
        (f"{THOUGHT}{FINAL}  a < b\n", [HM, ("content", "  a < b\n")]),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>Yes.", [HM, YES]),
        (f"{THOUGHT}{THOUGHT}", [("reasoning", "Hm.\n\nHm.")]),
        (f"{COMMENTARY}So.{NEXT}{FINAL}Yes.", [("content", "So.\n\nYes.")]),
        (f"{THOUGHT}{COMMENTARY}Yes.{NEXT}{CALL}<|call|>", [HM, YES, *OSLO]),
        (f"{TO}<|channel|>commentary json{BODY}", OSLO),
        (f"{THOUGHT}{TO}<|channel|>commentary{BODY}", [HM, *OSLO]),
        (f"<|channel|>commentary{TO}<|constrain|>json{BODY}", OSLO),
        (CALL + NEXT + CALL.replace("Oslo", "Rome"), OSLO + ROME),
        (CALL.replace("get_weather", "a.b"), [("call", "a.b"), OSLO[1]]),
        (CALL.replace("Oslo", NEXT), [OSLO[0], ("arguments", f'{{"city": "{NEXT}"}}')]),
        (f"<|channel|>commentary{TO}<|message|>", [OSLO[0], ("arguments", "{}")]),
        (f"{ANALYSIS}Say <|end|> or to=x.", [("reasoning", "Say <|end|> or to=x.")]),
        # The rest are slips.
        (f"<|channel|>analysis{TO} code{BODY}", OSLO),
        (f"<|channel|>commentary{TO}<|channel|>commentary{BODY}", OSLO),
        (CALL.replace("functions.", "").replace("<|message|>", ""), OSLO),
        (f"{CALL[:-1]}{NEXT}{FINAL}Yes.", [*OSLO, YES]),
        ("<|channel|>analysis to=python code<|message|>Hm.", [HM]),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Yes.", [YES]),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", [HM, YES]),
        (f"{ANALYSIS}Hm.<|end|>\n<|start|>assistant<|channel|>final Yes.", [HM, YES]),
        (f"<|channel|>commentary{NEXT}{FINAL}Yes.", [YES]),
        ("Yes.", [YES]),
    ],
)
def test_replies_as_the_model_writes_them(text, expected):
    assert parse(SYNTAX, [text]) == parse(SYNTAX, text) == expected


@pytest.mark.parametrize(
    ("options", "text", "content"),
    [
        ({"reasoning": None}, f"{THOUGHT}{FINAL}Yes.", f"{ANALYSIS}Hm.<|end|>\n\nYes."),
        ({"tool_format": None}, CALL, CALL),
        ({"starts_in_answer": True}, " to=be<|end|>", " to=be"),
        ({"is_exact": True}, f'{FINAL}"{NEXT}{THOUGHT}"', f'"{NEXT}{THOUGHT}"'),
    ],
)
def test_what_is_not_to_be_parsed_is_content(options, text, content):
    assert parse(replace(SYNTAX, **options), text) == [("content", content)]


def test_a_cut_reply_is_a_prefix_of_the_whole_and_shows_no_markup():
    text = f"{THOUGHT}{COMMENTARY}Yes.{NEXT}{CALL}{NEXT}{TO}<|channel|>commentary json{BODY}"
    whole = parse(SYNTAX, [text])
    for length in range(len(text)):
        *complete, (kind, last) = parse(SYNTAX, text[:length], cut=True) or [("reasoning", "")]
        assert complete == whole[: len(complete)]
        assert kind == whole[len(complete)][0] and whole[len(complete)][1].startswith(last)


FRAGMENTS = [*HARMONY_MARKERS, NEXT, ANALYSIS, FINAL, CALL, TO, "to=", "final", *'{}":< \na']


@quick
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20), st.booleans())
def test_any_split_parses_alike(fragments, cut):
    text = "".join(fragments)
    assert parse(SYNTAX, text, cut) == parse(SYNTAX, fragments, cut) == parse(SYNTAX, [text], cut)


@pytest.mark.parametrize("unit", [" to=x", "<|channel|>final x", "<|end|> ", f"{CALL[:-2]}{NEXT}"])
def test_work_grows_no_faster_than_the_reply(unit, monkeypatch):
    taken, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda *args: taken.append(take(*args)) or taken[-1])

    def work(count):
        taken.clear()
        parse(SYNTAX, [unit] * count)
        return sum(map(len, taken))

    assert work(400) < 6 * work(100)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer_with_markers(folder)
    return Tokenizer(folder)


def load(tokenizer, **flags):
    template = str(llama_cpp_files() / "openai-gpt-oss-120b.jinja")
    return TemplateManager(tokenizer, ServerArgs(model_path="m", chat_template=template, **flags))


@pytest.fixture(scope="module")
def templates(tokenizer):
    return load(tokenizer)


def test_a_turn_is_replayed_as_messages_and_its_reasoning_until_the_answer(templates):
    calls = [ToolCall("1", "get_weather", {"city": "Oslo"}), ToolCall("2", "now", {})]
    turns = [
        USER,
        Message("assistant", "So.", reasoning="Hm.", tool_calls=calls),
        Message("tool", "Noon", tool_call_id="2"),
        Message("tool", "Cold", tool_call_id="1"),
        Message("system", "Be brief."),
    ]
    rest = (
        f"{COMMENTARY}So.{NEXT}{TO}<|channel|>commentary json{BODY}<|call|>"
        f'<|start|>functions.get_weather to=assistant{COMMENTARY}"Cold"{NEXT}'
        " to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
        f'<|start|>functions.now to=assistant{COMMENTARY}"Noon"<|end|>'
        f"<|start|>user<|message|>Be brief.{NEXT}"
    )
    for choice in ("auto", "none"):
        prompt = templates.render(Chat(messages=turns, tools=TOOLS, tool_choice=choice)).text
        assert prompt.endswith(f"Hi{NEXT}{THOUGHT}{rest}")
        assert ("type get_weather = " in prompt) == (choice == "auto")
    turns += [Message("assistant", "Yes.", reasoning="Hm."), USER]
    prompt = templates.render(Chat(messages=turns, tools=TOOLS)).text
    assert f"Hi{NEXT}{rest}{FINAL}Yes.<|end|>" in prompt and "Hm." not in prompt


def test_quoted_markers_stay_text(templates, tokenizer):
    def markers(text):
        call = ToolCall("1", "get_weather", {"city": text})
        turn = Message("assistant", text, reasoning=text, tool_calls=[call])
        turns = [Message("user", text), turn, Message("tool", text, tool_call_id="1")]
        prompt = templates.render(Chat(messages=turns, tools=TOOLS))
        assert prompt.text.count(text) == 5
        return [it for it in templates.encode(prompt) if it in tokenizer.added_tokens.values()]

    assert markers(f"{THOUGHT}{FINAL}") == markers("Plain")


def test_a_default_that_the_template_trips_over_leaves_the_tools_in_their_place(templates):
    properties = {"n": {"type": "integer", "enum": [1, 2], "default": 2}}
    tool = Tool({"name": "f", "parameters": {"properties": properties}})
    assert (
        "n?: number, // default: 2," in templates.render(Chat(messages=[USER], tools=[tool])).text
    )


@pytest.mark.parametrize("names", [("gpt-oss", "gpt-oss"), ("openai", "openai_gptoss")])
def test_other_servers_names_for_the_parsers_choose_the_format(tokenizer, names):
    args = ServerArgs(model_path="m", tool_call_parser=names[0], reasoning_parser=names[1])
    syntax = TemplateManager(tokenizer, args).render(Chat(messages=[USER], tools=TOOLS)).syntax
    assert parse(syntax, THOUGHT + CALL) == [HM, *OSLO]


def test_the_parser_of_another_format_is_refused(tokenizer):
    with pytest.raises(ConfigError, match="--reasoning-parser qwen3 cannot read the gpt-oss"):
        load(tokenizer, reasoning_parser="qwen3")
