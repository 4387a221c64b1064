"""The grammar that a request asks for."""

import json
from typing import Any

from treadle import limits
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
        return await compiler.compile(key, text, frame)
    except GrammarError as refusal:
        at_fault = frame_key if refusal.part == "frame" or not key else key
        raise request.error(at_fault, refusal.problem) from None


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
