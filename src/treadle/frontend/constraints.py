"""The grammar that a request asks for."""

import json
from typing import Any

from treadle import limits
from treadle.chat.conversation import Chat
from treadle.chat.templates import Prompt
from treadle.frontend.fields import field_error, read
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.sampling_params import GrammarText, SamplingParams
from treadle.grammar.compiler import GrammarCompiler, GrammarError
from treadle.messages import Grammar

GRAMMAR_KEYS = ("json_schema", "regex", "ebnf", "lark", "structural_tag")


async def compile_grammar(
    compiler: GrammarCompiler, request: GenerateInput, params: SamplingParams
) -> Grammar | None:
    keys = [key for key in GRAMMAR_KEYS if getattr(params, key) is not None]
    if len(keys) > 1:
        raise request.error(keys[1], f"cannot be used together with {request.name_of(keys[0])}")
    key = keys[0] if keys else ""
    text = _as_text(getattr(params, key), request.name_of(key)) if key else ""
    frame_key, frame = "grammar_frame", request.grammar_frame or ""
    if params.grammar_after:
        if not key:
            raise request.error("grammar_after", f"needs one of {', '.join(GRAMMAR_KEYS)}")
        frame_key, frame = "grammar_after", compiler.frame_after(params.grammar_after)
    if not (key or frame):
        return None
    if len(frame) > limits.MAX_GRAMMAR_CHARS:
        problem = f"needs a grammar of more than {limits.MAX_GRAMMAR_CHARS} characters"
        raise request.error(frame_key, problem)
    try:
        return await compiler.compile(key, text, frame, request.grammar_prefill)
    except GrammarError as refusal:
        if refusal.part == "prefill":
            problem = f"ends with a reply that does not fit {request.name_of(key)}"
            raise request.error("input_ids", f"{problem}: {refusal.problem}") from None
        at_fault = frame_key if refusal.part == "frame" or not key else key
        raise request.error(at_fault, refusal.problem) from None


def begun_answer(chat: Chat, prompt: Prompt) -> str:
    """The final message that is being continued, as the prompt ends with it, less its reasoning."""
    text, syntax = chat.messages[-1].content, prompt.parsed_syntax
    if syntax.starts_in_reasoning:
        return ""
    if syntax.reasoning and not syntax.starts_in_answer:
        text = text.rpartition(syntax.reasoning.close)[2]
    return text if prompt.text.endswith(text.lstrip()) else text.rstrip()


def _as_text(grammar: str | dict[str, Any], name: str) -> str:
    if isinstance(grammar, dict):
        try:
            text = json.dumps(grammar)
        except (TypeError, ValueError, RecursionError) as error:
            raise field_error(name, f"is not valid: {error}") from None
        return str(read(GrammarText, text, name))
    if text := grammar.removeprefix("\ufeff"):
        return text
    raise field_error(name, "is empty")
