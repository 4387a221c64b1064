"""With no flags, each family's published template leads to its own format, both ways."""

import pytest

from tests.chat.test_parsers import OSLO, OSLO_JSON, OSLO_TAGGED, parse
from tests.chat_samples import WEATHER, write_tokenizer_with_markers
from tests.llama_cpp_files import llama_cpp_files
from treadle.args.server_args import ServerArgs
from treadle.chat.conversation import Chat, Message, Tool, ToolCall
from treadle.chat.templates import TemplateManager
from treadle.text.tokenizer import Tokenizer

MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
GRANITE_3 = "ibm-granite-granite-3.3-2B-Instruct"
TOOLS, USER = [Tool(WEATHER)], Message("user", "Hi")
MISTRAL_CALL = '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}'
LFM_CALL = '<|tool_call_start|>[get_weather(city="Oslo")]<|tool_call_end|>'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer_with_markers(folder)
    return Tokenizer(folder)


def load(tokenizer, name):
    path = llama_cpp_files() / f"{name}.jinja"
    return TemplateManager(tokenizer, ServerArgs(model_path="m", chat_template=str(path)))


def loop(city="Oslo", **fields):
    call = ToolCall("a1b2c3d4e", "get_weather", {"city": city})
    turn = Message("assistant", tool_calls=[call], **fields)
    return Chat(messages=[USER, turn, Message("tool", "Cold", tool_call_id=call.id)], tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "call", "result"),
    [
        (MINISTRAL, MISTRAL_CALL, "[TOOL_RESULTS]Cold["),
        ("unsloth-mistral-Devstral-Small-2507", MISTRAL_CALL, "[TOOL_RESULTS]Cold["),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            MISTRAL_CALL.replace("[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"),
            "a1b2c3d4e[TOOL_CONTENT]Cold[",
        ),
        ("HuggingFaceTB-SmolLM3-3B", OSLO_TAGGED, "user\nResult of get_weather: Cold"),
        (GRANITE_3, f"<|tool_call|>[{OSLO_JSON}]", "tool<|end_of_role|>Cold<"),
        ("ibm-granite-granite-4.0", OSLO_TAGGED, "<tool_response>\nCold\n"),
        ("ibm-granite-granite-4.1", OSLO_TAGGED, "<tool_response>\nCold\n"),
        ("LFM2-8B-A1B", LFM_CALL, "tool\n<|tool_response_start|>Cold<"),
        ("LFM2.5-Instruct", LFM_CALL, "tool\nCold<"),
        ("LFM2.5-8B-A1B", LFM_CALL.replace('"', "'"), "tool\nCold<"),
    ],
)
def test_a_call_is_read_and_replayed_in_the_familys_own_tokens(tokenizer, name, call, result):
    templates = load(tokenizer, name)
    prompt = templates.render(loop())
    assert parse(prompt.parsed_syntax, call) == OSLO
    assert result in prompt.text.partition(call)[2]
    assert templates.encode(prompt) == tokenizer.encode(prompt.text)


def test_a_marker_that_a_call_quotes_stays_text(tokenizer):
    templates, marker = load(tokenizer, "LFM2-8B-A1B"), "<|tool_call_end|>"
    prompt = templates.render(loop(marker))
    assert prompt.text.count(marker) == 2
    assert templates.encode(prompt).count(tokenizer.added_tokens[marker]) == 1


def test_ministral_gets_its_reasoning_back(tokenizer):
    prompt = load(tokenizer, MINISTRAL).render(loop(content="So.", reasoning="Hm."))
    reply = f"[THINK]Hm.[/THINK]So.{MISTRAL_CALL}"
    assert f"[/INST]{reply}" in prompt.text
    assert parse(prompt.parsed_syntax, reply) == [("reasoning", "Hm."), ("content", "So."), *OSLO]


def test_granite_3_thinks_when_asked_and_its_answer_is_unwrapped(tokenizer):
    templates, chat = load(tokenizer, GRANITE_3), Chat(messages=[USER])
    assert "<think>" not in templates.render(chat).text
    chat.hint_effort("high")
    prompt = templates.render(chat)
    assert "<think>" in prompt.text
    reply = "<think>Hm.</think>\n<response>\nEnd with </response>.\n</response>\n"
    expected = [("reasoning", "Hm."), ("content", "End with </response>.")]
    assert parse(prompt.parsed_syntax, reply) == parse(prompt.parsed_syntax, [reply]) == expected
