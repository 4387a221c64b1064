"""Chat templates for GGUF files that have none, as Ollama's do not: it renders prompts in Go."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoint.gguf.header import Header
from treadle.text.tokenizer import Tokenizer

_CHATML = {"start": "<|im_start|>", "separator": "\n", "end": "<|im_end|>\n"}
_GRANITE = {
    "start": "<|start_of_role|>",
    "separator": "<|end_of_role|>",
    "end": "<|end_of_text|>\n",
}
_PHI_3 = {"start": "<|", "separator": "|>\n", "end": "<|end|>\n"}
_PHI_4 = _CHATML | {"separator": "<|im_sep|>", "end": "<|im_end|>"}
_PHI_4_MINI = _PHI_3 | {"separator": "|>", "end": "<|end|>"}
_MISTRAL_11 = {"version": 11, "args": "[ARGS]"}
_MISTRAL_13 = _MISTRAL_11 | {"version": 13, "think": ["[THINK]", "[/THINK]"]}

# Name, markers, file, settings. The first that fits counts: a fine-tune keeps its base's markers.
_TEMPLATES: list[tuple[str, str, str, dict[str, Any]]] = [
    ("Gemma 4", "<|turn>", "gemma4", {}),
    ("harmony", "<|start|> <|channel|> <|message|>", "harmony", {}),
    ("Granite 4", "<|start_of_role|> <tool_call>", "hermes", _GRANITE),
    ("Granite 3", "<|start_of_role|>", "granite3", {}),
    ("Phi-4", "<|im_start|> <|im_sep|>", "plain", _PHI_4),
    ("LFM2", "<|im_start|> <|tool_list_start|>", "lfm2", {"wraps": True}),
    ("LFM2.5", "<|im_start|> <|tool_call_start|>", "lfm2", {}),
    ("Qwen3", "<|im_start|> <tool_call> <think>", "qwen3", {}),
    ("Hermes", "<|im_start|> <tool_call>", "hermes", _CHATML),
    ("ChatML", "<|im_start|>", "plain", _CHATML),
    ("Gemma 3", "<start_of_turn>", "gemma3", {}),
    ("Llama 3.1", "<|start_header_id|> <|python_tag|>", "llama3", {"calls": True}),
    ("Llama 3", "<|start_header_id|>", "llama3", {}),
    ("Mistral v13", "[INST] [ARGS] [THINK]", "mistral", _MISTRAL_13),
    ("Mistral v11", "[INST] [ARGS]", "mistral", _MISTRAL_11),
    ("Mistral v7", "[INST] [SYSTEM_PROMPT]", "mistral", {"version": 7}),
    ("Mistral v3", "[INST]", "mistral", {"version": 3}),
    ("Phi-4-mini", "<|user|> <|assistant|> <|end|> <|/tool|>", "plain", _PHI_4_MINI),
    ("Phi-3", "<|user|> <|assistant|> <|end|>", "plain", _PHI_3),
]
# DeepSeek's distilled models keep Llama's or Qwen's markers, and were taught other ones.
_FOREIGN_MARKER = "<｜User｜>"  # noqa: RUF001
_QWEN_3_5_END_OF_TEXT = 248_044  # its chat markers are Qwen3's, in a larger vocabulary


class Builtin(NamedTuple):
    name: str
    source: str


def choose_builtin(tokenizer: Tokenizer) -> Builtin | None:
    """None unless the model is a GGUF file, with the markers of a family that is listed above."""
    tokens = tokenizer.added_tokens
    fitting = [row for row in _TEMPLATES if tokens.keys() >= set(row[1].split())]
    if (
        not fitting
        or _FOREIGN_MARKER in tokens
        or not (header := Header.stored_in(tokenizer.folder))
    ):
        return None
    name, _, file, settings = fitting[0]
    if name == "Qwen3" and tokens.get("<|endoftext|>") == _QWEN_3_5_END_OF_TEXT:
        name, settings = "Qwen3.5", {"xml": True}
    elif name == "Gemma 4":
        # E2B and E4B, which alone have these embeddings, take an empty thought as a cue to reason.
        settings = {"empty_thought": not header.own("embedding_length_per_layer_input", int, 0)}
    bos = tokenizer.special_tokens.get("bos_token", "")
    if tokenizer.encode("")[:1] == [tokens.get(bos)]:
        settings = settings | {"bos": bos}
    # They are part of the source, since that is where the formats of calls and reasoning are read.
    prelude = "".join(f"{{% set {key} = {json.dumps(it)} %}}" for key, it in settings.items())
    return Builtin(name, prelude + Path(__file__).with_name(f"{file}.jinja").read_text("utf-8"))
