"""The templates for GGUF files that have none, beside the published ones."""

import re
import shutil
from functools import cache

import pytest

from tests.chat.histories import History
from tests.chat_samples import HARMONY_MARKERS, WEATHER
from tests.llama_cpp_files import llama_cpp_files
from tests.models.gguf.writer import LETTERS, write_vocabulary
from treadle.args.server_args import ServerArgs
from treadle.chat.conversation import Chat, Message, Tool, ToolCall
from treadle.chat.templates import TemplateManager
from treadle.chat.templates.builtin import choose_builtin
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.text.tokenizer import Tokenizer

CHATML, LLAMA = "<|im_start|> <|im_end|>", "<|start_header_id|> <|end_header_id|> <|eot_id|>"
GRANITE, PHI = "<|start_of_role|> <|end_of_role|>", "<|system|> <|user|> <|assistant|> <|end|>"
QWEN_3 = f"{CHATML} <tool_call> <think> <|endoftext|>"
MISTRAL_7 = "[INST] [TOOL_CALLS] [SYSTEM_PROMPT] [TOOL_CONTENT]"
MARKERS = {
    "Gemma 3": "<start_of_turn> <end_of_turn>",
    "Gemma 4": "<|turn> <turn|> <|tool_call>",
    "harmony": " ".join(HARMONY_MARKERS),
    "Qwen3.5": QWEN_3,
    "Qwen3": QWEN_3,
    "Hermes": f"{CHATML} {LLAMA} <tool_call>",
    "ChatML": CHATML,
    "LFM2": f"{CHATML} <|tool_call_start|> <|tool_list_start|>",
    "LFM2.5": f"{CHATML} <|tool_call_start|>",
    "Llama 3": LLAMA,
    "Llama 3.1": f"{LLAMA} <|python_tag|>",
    "Mistral v3": "[INST] [TOOL_CALLS]",
    "Mistral v7": MISTRAL_7,
    "Mistral v11": f"{MISTRAL_7} [ARGS] [CALL_ID]",
    "Mistral v13": f"{MISTRAL_7} [ARGS] [CALL_ID] [THINK]",
    "Phi-3": PHI,
    "Phi-4": f"{CHATML} <|im_sep|>",
    "Phi-4-mini": f"{PHI} <|/tool|>",
    "Granite 3": f"{GRANITE} <|tool_call|>",
    "Granite 4": f"{GRANITE} {CHATML} <tool_call> <think>",
}
PUBLISHED = {
    "Gemma 3": "google-gemma-2-2b-it",
    "Gemma 4": "google-gemma-4-31B-it",
    "harmony": "openai-gpt-oss-120b",
    "Qwen3.5": "Qwen3.5-4B",
    "Qwen3": "Qwen-Qwen3-0.6B",
    "Hermes": "Qwen-Qwen2.5-7B-Instruct",
    "LFM2": "LFM2-8B-A1B",
    "LFM2.5": "LFM2.5-Instruct",
    "Llama 3.1": "meta-llama-Llama-3.1-8B-Instruct",
    "Mistral v3": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral v11": "Mistral-Small-3.2-24B-Instruct-2506",
    "Mistral v13": "mistralai-Ministral-3-14B-Reasoning-2512",
    "Phi-3": "microsoft-Phi-3.5-mini-instruct",
    "Granite 3": "ibm-granite-granite-3.3-2B-Instruct",
    "Granite 4": "ibm-granite-granite-4.0",
}
# The differences that docs/chat.md lists. What these match is cut from both prompts.
AROUND_TOOLS = [r"(?<=# Tools\n\n).*?(?=<tools>\n)", r"(?<=\n</tools>).*?(?=(\n\ns0x)?<\|im_end)"]
DIFFERENCES = {
    "Qwen3.5": AROUND_TOOLS,
    "Qwen3": AROUND_TOOLS,
    "Hermes": AROUND_TOOLS,
    "Granite 4": [r"(?<=s0x\n\n).*?(?=<tools>\n)", r"(?<=\n</tools>).*?(?=<\|end_of_text)"],
    "Llama 3.1": [
        r"Cutting Knowledge[^\n]*\nToday Date[^\n]*\n\n|(?<=Environment: ipython\n)\n",
        r"(Given the following|To call one of).*?(?=\{\n)",
    ],
}
NO_REASONING = "LFM2.5", "Granite 3"
HAVE_DEFAULT_SYSTEM = "Hermes", "Llama 3.1", "Mistral v11", "Mistral v13", "Granite 3", "Granite 4"

NESTED = {
    "name": "book",
    "description": "Book a trip.",
    "parameters": {
        "type": "object",
        "properties": {
            "stops": {"type": "array", "items": {"type": "string"}, "description": "In order"},
            "Return": {"type": "boolean"},
            "note": {"type": "string", "nullable": True},
        },
    },
}
TOOLS = [Tool(WEATHER), Tool(NESTED)]
SYSTEM, USER = Message("system", "s0x"), Message("user", " u0x\n")
REPLY, NEXT_USER = Message("assistant", " a0x ", reasoning="Hmm."), Message("user", "u1x")
OSLO = ToolCall("abcdefgh1", "get_weather", {"days": 2, "city": "Tromsø"})
TRIP = ToolCall("abcdefgh2", "book", {"stops": ["a", "b"], "Return": True})


def loop(*calls, **fields):
    results = [Message("tool", f'"{it.name}" done', tool_call_id=it.id) for it in calls]
    return [Message("assistant", tool_calls=list(calls), **fields), *results]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """Makes the tokenizer of a GGUF file that has these markers."""

    def make(markers, *, first_id=0, more=None, adds_bos=False):
        folder, added = tmp_path_factory.mktemp("gguf"), markers.split()
        filler = [chr(0x10000 + n) for n in range(first_id - len(LETTERS["tokens"]))]
        values = LETTERS | {
            "tokens": [*LETTERS["tokens"], *filler, *reversed(added)],
            "token_type": [*LETTERS["token_type"], *[1] * len(filler), *[3] * len(added)],
            "add_bos_token": adds_bos,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_ASSETS_CACHE", str(folder))
            return Tokenizer(fetch_metadata(str(write_vocabulary(folder / "m.gguf", values, more))))

    return make


def load(tokenizer, **flags):
    return TemplateManager(tokenizer, ServerArgs(model_path="m", **flags))


@pytest.fixture(scope="module")
def family(vocabulary):
    """Gives the built-in template of that name, and the published one."""

    @cache
    def templates(name):
        tokenizer = vocabulary(MARKERS[name], first_id=248_044 if name == "Qwen3.5" else 0)
        assert choose_builtin(tokenizer).name == name
        path = name in PUBLISHED and str(llama_cpp_files() / f"{PUBLISHED[name]}.jinja")
        return load(tokenizer), path and load(tokenizer, chat_template=path)

    return templates


def assert_same(family, name, messages, effort=None, **fields):
    chat = Chat(messages=messages, **fields)
    chat.hint_effort(effort)
    ours, published = (it.render(chat) for it in family(name))
    texts = [ours.text, published.text]
    for pattern in DIFFERENCES.get(name, []):
        texts = [re.sub(pattern, "", text, flags=re.S) for text in texts]
    assert texts[0] == texts[1]
    assert type(ours.syntax.tool_format) is type(published.syntax.tool_format)
    assert ours.syntax.reasoning == (None if name in NO_REASONING else published.syntax.reasoning)


@pytest.mark.parametrize("name", PUBLISHED)
def test_plain_chats_get_the_published_prompt(family, name):
    for effort in (None, "none", "high"):
        assert_same(family, name, [SYSTEM, USER], effort)
    assert_same(family, name, [SYSTEM, USER, REPLY, NEXT_USER])
    assert_same(family, name, [SYSTEM, USER, REPLY], continue_final_message=True)
    if name not in HAVE_DEFAULT_SYSTEM:
        assert_same(family, name, [USER, REPLY, NEXT_USER])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tool_round_trip_gets_the_published_prompt(family, name):
    turns = [SYSTEM, NEXT_USER, *loop(OSLO, reasoning="So."), REPLY, USER, *loop(OSLO, TRIP)]
    for end in (2, 4, 6, 9):
        assert_same(family, name, turns[:end], tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        (
            "ChatML",
            "<|im_start|>system\ns0x<|im_end|>\n<|im_start|>user\nu1x<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        (
            "Phi-4",
            "<|im_start|>system<|im_sep|>s0x<|im_end|><|im_start|>user<|im_sep|>u1x<|im_end|>"
            "<|im_start|>assistant<|im_sep|>",
        ),
        ("Phi-4-mini", "<|system|>s0x<|end|><|user|>u1x<|end|><|assistant|>"),
        ("Mistral v7", "<s>[SYSTEM_PROMPT]s0x[/SYSTEM_PROMPT][INST]u1x[/INST]"),
        (
            "Llama 3",
            "<s><|start_header_id|>system<|end_header_id|>\n\ns0x<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nu1x<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_families_with_no_published_template_at_hand(family, name, prompt):
    ours, _ = family(name)
    assert ours.render(Chat(messages=[SYSTEM, NEXT_USER])).text == prompt
    offer = ours.render(Chat(messages=[USER], tools=TOOLS))
    assert offer.syntax.tool_format.opener == ("[TOOL_CALLS]" if "[" in prompt else "<tool_call>")


@pytest.mark.parametrize("name", MARKERS)
def test_any_history_keeps_each_text_once_and_in_order(family, name):
    ours, _ = family(name)
    has_own_format = "You can call" not in ours.render(Chat(messages=[USER], tools=TOOLS)).text
    assert has_own_format != (name in ("Gemma 3", "ChatML", "Llama 3") or "Phi" in name)
    for seed in range(40):
        history = History(seed)
        prompt = ours.render(Chat(messages=history.messages, tools=history.tools)).text
        assert all(text in prompt for text in history.tool_texts), seed
        assert not (has_own_format and "You can call" in prompt), seed
        for texts in [*history.orders, history.system_texts]:
            assert [prompt.count(text) for text in texts] == [1] * len(texts), seed
            assert sorted(texts, key=prompt.index) == texts, seed


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("harmony", 'a?: ("x" | 1)[] | {\n// In\nb: number,\n},'),
        (
            "Gemma 4",
            "a:{anyOf:[{items:{enum:['x',1]},type:'ARRAY'},{properties:{b:{description:'In',"
            "type:'INTEGER'}},required:['b'],type:'OBJECT'}]}".replace("'", '<|"|>'),
        ),
    ],
)
def test_unions_and_nested_objects_are_spelled_out(family, name, listed):
    inner = {"b": {"type": "integer", "description": "In"}}
    options = [
        {"type": "array", "items": {"enum": ["x", 1]}},
        {"type": "object", "properties": inner, "required": ["b"]},
    ]
    tool = Tool({"name": "f", "parameters": {"properties": {"a": {"anyOf": options}}}})
    assert listed in family(name)[0].render(Chat(messages=[USER], tools=[tool])).text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Qwen3", "<think>\nHmm.\n</think>\n\nYes"),
        ("Qwen3.5", "Hmm.\n</think>\n\nYes"),
        ("Gemma 4", "<|channel>thought\nHmm.\n<channel|>Yes"),
    ],
)
def test_reasoning_that_a_client_left_in_a_reply_is_dropped(family, name, content):
    turns = [USER, Message("assistant", content), NEXT_USER]
    assert_same(family, name, turns)
    assert "Hmm" not in family(name)[0].render(Chat(messages=turns)).text


def test_the_small_gemma_4_models_get_no_empty_thought(vocabulary):
    more = {"llama.embedding_length_per_layer_input": 256}
    templates = load(vocabulary(MARKERS["Gemma 4"], more=more))
    assert templates.render(Chat(messages=[USER])).text.endswith("<turn|>\n<|turn>model\n")


def test_chatml_starts_with_bos_if_the_file_asks_for_one(vocabulary):
    templates = load(vocabulary(CHATML, adds_bos=True))
    assert templates.render(Chat(messages=[USER])).text.startswith("<s><|im_start|>user")


def test_only_a_gguf_file_with_known_markers_and_no_template_gets_one(vocabulary, tmp_path, caplog):
    chat, bare = Chat(messages=[USER]), vocabulary(CHATML)
    assert (
        load(vocabulary(CHATML, more={"tokenizer.chat_template": "own"})).render(chat).text == "own"
    )
    (tmp_path / "given.jinja").write_text("given")
    assert load(bare, chat_template=str(tmp_path / "given.jinja")).render(chat).text == "given"
    folder = shutil.copytree(bare.folder, tmp_path / "hugging-face")
    (folder / "gguf_header.json").unlink()
    for tokenizer in (Tokenizer(folder), vocabulary("<|x|>"), vocabulary(f"{LLAMA} <｜User｜>")):
        with pytest.raises(RequestError, match="no chat template"):
            load(tokenizer).render(chat)
    assert not caplog.records
    load(bare).render(chat)
    [record] = caplog.records
    assert "the built-in one for ChatML" in record.getMessage()
