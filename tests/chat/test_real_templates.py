"""Properties that hold under every chat template that llama.cpp has collected."""

import cProfile
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.histories import History
from tests.chat_samples import WEATHER
from tests.llama_cpp_files import llama_cpp_files
from treadle.args.server_args import ServerArgs
from treadle.chat.conversation import Chat, Message, Tool, ToolCall
from treadle.chat.templates import TemplateManager
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text.tokenizer import Tokenizer

# Speech and translation models, and one that needs variables of its own.
NOT_FOR_CHAT = re.compile(r"-tts|-ASR|translategemma|firefunction")
SEEDS = 16
GEMMA_4, NEMO = "google-gemma-4-31B-it", "mistralai-Mistral-Nemo-Instruct-2407"
HERMES_3, QWEN_3_5 = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Qwen3.5-4B"
GPT_OSS, MINISTRAL = "openai-gpt-oss-120b", "mistralai-Ministral-3-14B-Reasoning-2512"
# Text beside a call becomes reasoning in these, or follows the call.
MISPLACE_TEXT = GPT_OSS, "llm-jp-llm-jp-4.1-8b-thinking", "LFM2.5-VL"
TOOLS = [Tool(WEATHER)]


class RealTemplate:
    def __init__(self, path, tokenizer):
        self.name, self._source, self._tokens = (
            path.stem,
            path.read_text(),
            tokenizer.special_tokens,
        )
        self._manager = TemplateManager(
            tokenizer, ServerArgs(model_path="model", chat_template=str(path))
        )
        self.prints_calls = "You can call these tools" not in self.render([USER], TOOLS)

    def render(self, messages, tools=(), **options):
        return self._manager.render(Chat(messages=messages, tools=list(tools), **options)).text

    def reference(self, messages, tools=()):
        """What transformers makes of it. Empty if that is an error."""
        definitions = [{"type": "function", "function": tool.definition} for tool in tools]
        try:
            [text], _ = render_jinja_template(
                [list(map(as_dict, messages))],
                tools=definitions or None,
                chat_template=self._source,
                add_generation_prompt=True,
                **self._tokens,
            )
        except Exception:
            return ""
        return text


@pytest.fixture(scope="module")
def templates(real_model):
    tokenizer = Tokenizer(fetch_metadata(real_model))
    paths = [
        path for path in llama_cpp_files().glob("*.jinja") if not NOT_FOR_CHAT.search(path.stem)
    ]
    assert len(paths) > 70
    return {path.stem: RealTemplate(path, tokenizer) for path in sorted(paths)}


def as_dict(message):
    turn = {"role": message.role, "content": message.content}
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": call.arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    turn |= {"tool_call_id": message.tool_call_id} if message.tool_call_id else {}
    reasoning = dict.fromkeys(["reasoning_content", "thinking"], message.reasoning)
    return turn | reasoning if message.reasoning else turn


def loop(number, text="", reasoning=""):
    call = ToolCall(f"abcdefgh{number}", "get_weather", {"city": f"c{number}x"})
    return [
        Message("assistant", text, reasoning=reasoning, tool_calls=[call]),
        Message("tool", f"r{number}x", tool_call_id=call.id),
    ]


SYSTEM, USER, NEXT_USER = Message("system", "s0x"), Message("user", "u0x"), Message("user", "u1x")
REPLY = Message("assistant", "a0x", reasoning="Hmm.")


def extends(later, earlier):
    """Whether `later` keeps all of `earlier` up to its last text. The rest invites a reply."""
    ends = [tag.end() for tag in re.finditer(r"\d+x", earlier)]
    return later.startswith(earlier[: max(ends, default=0)])


def test_each_text_is_there_once_in_order_and_beside_its_call(templates):
    for number, template in enumerate(templates.values()):
        for seed in range(number * SEEDS, (number + 1) * SEEDS):
            history, where = History(seed), (template.name, seed)
            prompt = template.render(history.messages, history.tools)
            assert all(name in prompt for name in history.tool_texts), where
            for texts in [*history.orders, history.system_texts]:
                assert [prompt.count(text) for text in texts] == [1] * len(texts), where
                assert sorted(texts, key=prompt.index) == texts, where


def test_the_next_prompt_extends_this_one_as_far_as_the_template_allows(templates):
    """Many drop old reasoning, or move the tools, when the user speaks, and a few at each turn."""
    turns = [SYSTEM, USER, *loop(1, reasoning="Hmm."), *loop(2, reasoning="So."), REPLY, NEXT_USER]
    always_rewrite = []
    for number, template in enumerate(templates.values()):
        first, second, third = (template.render(turns[:end], TOOLS) for end in (4, 6, 8))
        if not extends(second, first):
            always_rewrite.append(template.name)
            continue
        for seed in range(number * SEEDS, (number + 1) * SEEDS, 2):
            history = History(seed)
            prompts = {
                end: template.render(history.messages[:end], history.tools) for end in history.ends
            }
            for start, end in pairwise(history.ends):
                added = history.messages[start:end]
                in_loop = any(it.tool_calls for it in added) and all(
                    it.role != "user" for it in added
                )
                # A result that is written as text is a user's turn too.
                may_drop_reasoning = "Hmm." in prompts[start] and not template.prints_calls
                if (in_loop or extends(third, second)) and not may_drop_reasoning:
                    assert extends(prompts[end], prompts[start]), (template.name, seed, end)
    assert always_rewrite == ["LFM2.5-VL"]


def test_well_formed_conversations_are_rendered_as_by_transformers(templates):
    plain = [[USER], [SYSTEM, USER], [USER, REPLY, NEXT_USER], [SYSTEM, USER, REPLY, NEXT_USER]]
    with_tools = [[SYSTEM, USER], [USER, *loop(1), *loop(2)], [USER, *loop(1), REPLY, NEXT_USER]]
    with_tools += [[SYSTEM, USER, *loop(1, "a1x", "Hmm."), REPLY, NEXT_USER]]
    compared = 0
    for template in templates.values():
        cases = [(turns, []) for turns in plain] + [
            (it, TOOLS) for it in with_tools if template.prints_calls
        ]
        for turns, tools in cases:
            if template.name == MINISTRAL:  # which takes reasoning in another shape
                turns = [replace(it, reasoning="") for it in turns]
            expected = template.reference(turns, tools)
            texts = [turn.content for turn in turns if turn.content]
            if tools and "c1x" not in expected and any(it.tool_calls for it in turns):
                continue  # the template leaves calls to the content
            if template.name in MISPLACE_TEXT and any(it.content and it.tool_calls for it in turns):
                continue
            if (
                all(text in expected for text in texts)
                and sorted(texts, key=expected.index) == texts
            ):
                assert template.render(turns, tools) == expected, template.name
                compared += 1
    assert compared > 340


def test_text_and_call_are_one_turn_as_the_model_wrote_them(templates):
    turns = [USER, *loop(1, "a1x")]
    assert (
        templates[GEMMA_4]
        .render(turns, TOOLS)
        .endswith(
            '<|turn>model\na1x<|tool_call>call:get_weather{city:<|"|>c1x<|"|>}<tool_call|>'
            '<|tool_response>response:get_weather{value:<|"|>r1x<|"|>}<tool_response|>'
        )
    )
    call = '{"name": "get_weather", "arguments": {"city": "c1x"}'
    assert f"[/INST]a1x[TOOL_CALLS][{call}" in templates[NEMO].render(turns, TOOLS)
    assert f"assistant\na1x\n<tool_call>\n{call}" in templates[HERMES_3].render(turns, TOOLS)
    apart = [USER, Message("assistant", "a1x"), *loop(1)]
    assert templates[GEMMA_4].render(apart, TOOLS) == templates[GEMMA_4].render(turns, TOOLS)


def test_mistral_nemo_keeps_the_system_prompt_and_lists_the_tools_once(templates):
    nemo = templates[NEMO]
    asked = nemo.render([SYSTEM, USER], TOOLS)
    assert "s0x" in asked and nemo.render([SYSTEM, USER, *loop(1)], TOOLS).startswith(asked)
    assert nemo.render([USER, REPLY, USER], TOOLS).count("[AVAILABLE_TOOLS]") == 1


def test_a_parameter_may_be_named_like_a_keyword_of_its_schema(templates):
    def tool(suffix):
        inner = {"type" + suffix: {"type": "string", "description": "p1x"}}
        outer = {
            "description" + suffix: {"type": "object", "description": "p2x", "properties": inner}
        }
        return Tool(WEATHER | {"parameters": {"type": "object", "properties": outer}})

    for template in templates.values():
        expected = template.render([USER], [tool("_x")]).replace("description_x", "description")
        assert template.render([USER], [tool("")]) == expected.replace("type_x", "type"), (
            template.name
        )


def test_a_conversation_needs_no_user(templates):
    for template in templates.values():
        for tools in ([], TOOLS):
            assert "s0x" in template.render([SYSTEM], tools), template.name
            prompt = template.render([SYSTEM, *loop(1)], tools)
            assert re.findall(r"[scr]\dx", prompt) == ["s0x", "c1x", "r1x"], template.name
    prompt = templates[QWEN_3_5].render([SYSTEM, *loop(1)], TOOLS)
    assert "s0x<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant" in prompt
    as_result = Message("user", "<tool_response>u0x</tool_response>")
    assert as_result.content in templates[QWEN_3_5].render([as_result])


def test_a_quoted_closing_tag_takes_no_text_with_it(templates):
    quoting = Message("assistant", "a1x ends with </think>, and a2x too: </think>.")
    thinking = Message("assistant", "<think>\nHmm.\n</think>\n\na1x")
    for template in templates.values():
        assert quoting.content in template.render([USER, quoting, NEXT_USER]), template.name
    turns = [USER, thinking, NEXT_USER]
    assert templates[QWEN_3_5].render(turns) == templates[QWEN_3_5].reference(turns)


def test_a_prefill_ends_the_prompt(templates):
    turns = [SYSTEM, USER, *loop(1, "a1x"), Message("assistant", "a2x")]
    for template in templates.values():
        prompt = template.render(turns, TOOLS, continue_final_message=True)
        assert prompt.endswith("a2x") and "s0x" in prompt and "a1x" in prompt, template.name


def test_loading_a_deferred_tool_changes_only_the_tail(templates):
    call, result = loop(2, reasoning="So.")
    loading = replace(result, loaded_tools=[Tool({"name": "f9x", "description": "Late."})])
    turns = [SYSTEM, USER, *loop(1, reasoning="Hmm."), call]
    for template in templates.values():
        plain, loaded = (template.render([*turns, last], TOOLS) for last in (result, loading))
        assert extends(loaded, plain) and loaded.index("f9x") > loaded.index("r2x"), template.name


@pytest.mark.parametrize(
    ("name", "asked", "taken"),
    [
        ("IFM-K2-Horizon", "minimal", "low"),  # which refuses other values
        ("tencent-Hy3", "medium", "high"),
        ("tencent-Hy3", "none", "no_think"),
        ("muse-spark", "max", "high"),  # which ignores them
        ("deepseek-ai-DeepSeek-V4", "xhigh", "max"),
        ("deepseek-ai-DeepSeek-V4", "low", "medium"),
        (GPT_OSS, "low", "low"),
        (GPT_OSS, "none", "low"),  # which would print any word
        (GPT_OSS, "xhigh", "high"),
        (GPT_OSS, "default", "medium"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(templates, name, asked, taken):
    def prompt(kind, effort):
        variables = {"reasoning_effort": effort, "enable_thinking": asked != "none"}
        return templates[name].render([USER], **{kind: variables})

    assert prompt("template_hints", asked) == prompt("template_kwargs", taken)


@pytest.mark.parametrize("name", [GEMMA_4, NEMO, QWEN_3_5])
def test_work_grows_no_faster_than_the_conversation(templates, name):
    def calls_made(size):
        """By Python, which unlike time is the same on any machine."""
        calls = [ToolCall(f"id{i}", "get_weather", {}) for i in range(size)]
        results = [Message("tool", "r", tool_call_id=call.id) for call in reversed(calls)]
        turns = [*[USER, REPLY] * size, USER, Message("assistant", tool_calls=calls), *results]
        tools = [Tool(WEATHER | {"name": f"f{i}"}) for i in range(size)]
        with cProfile.Profile() as profile:
            prompt = templates[name].render(turns, tools, allowed_tools=[it.name for it in tools])
        return sum(entry.callcount for entry in profile.getstats()) + len(prompt)

    assert calls_made(280) < 4.2 * calls_made(70)
