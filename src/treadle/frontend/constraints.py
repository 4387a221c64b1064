"""The grammar that a request asks for."""

import json

from treadle import limits
from treadle.frontend.fields import read
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.sampling_params import GrammarText, StopText
from treadle.grammar.compiler import GrammarCompiler, GrammarError
from treadle.messages import Grammar

GRAMMAR_KEYS = ("json_schema", "regex", "ebnf", "lark", "structural_tag")


async def compile_grammar(compiler: GrammarCompiler, request: GenerateInput) -> Grammar | None:
    params = request.sampling_params
    keys = [key for key in GRAMMAR_KEYS if params.get(key) is not None]
    if len(keys) > 1:
        raise request.error(keys[1], f"cannot be used together with {request.name_of(keys[0])}")
    key, text = (keys[0], _as_text(request, keys[0])) if keys else ("", "")
    frame_key, frame = "grammar_frame", request.grammar_frame or ""
    if after := read(StopText, params.get("grammar_after") or "", "grammar_after"):
        if not key:
            raise request.error("grammar_after", f"needs one of {', '.join(GRAMMAR_KEYS)}")
        frame_key, frame = "grammar_after", compiler.frame_after(after)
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


def _as_text(request: GenerateInput, key: str) -> str:
    value = request.sampling_params[key]
    if isinstance(value, dict) and key in ("json_schema", "structural_tag"):
        try:
            value = json.dumps(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise request.error(key, f"is not valid: {error}") from None
    text: str = read(GrammarText, value, request.name_of(key)).removeprefix("\ufeff")
    if not text:
        raise request.error(key, "is empty")
    return text
