"""The grammar that a request asks for."""

import json

from treadle import limits
from treadle.frontend.fields import Fields
from treadle.frontend.inputs import GenerateInput
from treadle.grammar.compiler import GrammarCompiler, GrammarError
from treadle.messages import Grammar

GRAMMAR_KEYS = ("json_schema", "regex", "ebnf", "lark", "structural_tag")


async def compile_grammar(compiler: GrammarCompiler, request: GenerateInput) -> Grammar | None:
    params = Fields(request.sampling_params, request.field_names)
    keys = [key for key in GRAMMAR_KEYS if params.get(key) is not None]
    if len(keys) > 1:
        raise params.error(keys[1], f"cannot be used together with {params.name(keys[0])}")
    key, text = (keys[0], _as_text(params, keys[0])) if keys else ("", "")
    frame_key, frame = "grammar_frame", request.grammar_frame or ""
    if after := params.string("grammar_after", "", limits.MAX_STOP_CHARS):
        if not key:
            raise params.error("grammar_after", f"needs one of {', '.join(GRAMMAR_KEYS)}")
        frame_key, frame = "grammar_after", compiler.frame_after(after)
    if not (key or frame):
        return None
    if len(frame) > limits.MAX_GRAMMAR_CHARS:
        problem = f"needs a grammar of more than {limits.MAX_GRAMMAR_CHARS} characters"
        raise params.error(frame_key, problem)
    try:
        return await compiler.compile(key, text, frame)
    except GrammarError as refusal:
        at_fault = frame_key if refusal.part == "frame" or not key else key
        raise params.error(at_fault, refusal.problem) from None


def _as_text(params: Fields, key: str) -> str:
    value = params.get(key)
    if isinstance(value, dict) and key in ("json_schema", "structural_tag"):
        try:
            params = Fields({key: json.dumps(value)}, {key: params.name(key)})
        except (TypeError, ValueError, RecursionError) as error:
            raise params.error(key, f"is not valid: {error}") from None
    text = params.string(key, "", limits.MAX_GRAMMAR_CHARS).removeprefix("\ufeff")
    if not text:
        raise params.error(key, "is empty")
    return text
