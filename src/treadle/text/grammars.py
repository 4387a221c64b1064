"""From a request's schema, regex or grammar to one checked llguidance grammar."""

import asyncio
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from treadle.messages import Grammar
from treadle.text import limits
from treadle.text.fields import Fields
from treadle.text.inputs import GenerateInput
from treadle.text.parsers.lark import LarkBuilder
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_Answer = tuple[str, str]  # a key of `GRAMMAR_KEYS` and its text

GRAMMAR_KEYS = ("json_schema", "regex", "ebnf", "lark", "structural_tag")
# Unbounded, a model can fill its whole reply with white space. This allows deep indentation.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_TOKEN_REFERENCE = re.compile(r"<[^\s<>\"]+>")
_COMPILING_THREADS = 4
_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Works on threads of its own, so that a slow grammar holds up no other work."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._cached_compile = lru_cache(_CACHED_GRAMMARS)(self._compile)

    async def compile(self, request: GenerateInput) -> Grammar | None:
        params = Fields(request.sampling_params, request.field_names)
        keys = [key for key in GRAMMAR_KEYS if params.get(key) is not None]
        if len(keys) > 1:
            raise params.error(keys[1], f"cannot be used together with {params.name(keys[0])}")
        frame = request.grammar_frame
        if after := params.string("grammar_after", "", limits.MAX_STOP_CHARS):
            if not keys:
                raise params.error("grammar_after", f"needs one of {', '.join(GRAMMAR_KEYS)}")
            frame = self._frame_after(after)
        answer = (keys[0], _as_text(params, keys[0])) if keys else None
        if not frame:
            return await self._checked(params, keys[0], answer, None) if answer else None
        if len(frame) > limits.MAX_GRAMMAR_CHARS:
            problem = f"needs a grammar of more than {limits.MAX_GRAMMAR_CHARS} characters"
            raise params.error("grammar_frame", problem)
        if answer:  # alone first, so that a fault is laid at the right field
            await self._checked(params, keys[0], answer, None)
        return await self._checked(
            params, "grammar_after" if after else "grammar_frame", answer, frame
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _checked(
        self, params: Fields, field: str, answer: _Answer | None, frame: str | None
    ) -> Grammar:
        work = self._threads.submit(self._cached_compile, answer, frame)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(work), limits.MAX_GRAMMAR_SECONDS)
        except TimeoutError:
            problem = f"takes more than {limits.MAX_GRAMMAR_SECONDS:g} s to compile"
        except (ValueError, RecursionError) as error:
            problem = f"is not valid: {' '.join(str(error).split())[:400]}"
        raise params.error(field, problem)

    def _compile(self, answer: _Answer | None, frame: str | None) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        grammars = [{"lark_grammar": frame}] if frame else []
        if answer:
            first, *others = self._translate(*answer)
            grammars += [first | {"name": "answer"}, *others]
        source = json.dumps({"grammars": grammars})
        # The tokenizer is large and slow to load, and only a doubtful token name needs it.
        doubtful = (
            answer and answer[0] in ("lark", "ebnf") and self._may_name_unknown_token(answer[1])
        )
        is_error, messages = LLMatcher.validate_grammar_with_warnings(
            source,
            self._grammar_tokenizer if doubtful else None,
            limits=LLParserLimits(verbose_errors=False),
        )
        if is_error:
            raise ValueError(messages[0])
        return Grammar(source)

    def _translate(self, key: str, text: str) -> list[dict[str, Any]]:
        from llguidance import grammar_from

        if key == "json_schema":
            return [{"json_schema": _with_json_options(json.loads(text))}]
        if key == "lark":
            return [{"lark_grammar": text}]
        if key == "structural_tag":
            source = self._structural_tag(json.loads(text))
        else:
            source = grammar_from("regex" if key == "regex" else "ebnf", text)
        return json.loads(source)["grammars"] if source[0] == "{" else [{"lark_grammar": source}]

    def _frame_after(self, marker: str) -> str:
        token_id = self._tokenizer.added_tokens.get(marker)
        lark = LarkBuilder({} if token_id is None else {marker: token_id})
        return lark.grammar(rf"{lark.anything_through(marker)} /\n{{0,2}}/ @answer")

    def _structural_tag(self, spec: Any) -> str:
        from llguidance import StructTag

        try:
            tags = [
                StructTag(
                    trigger=next(t for t in spec["triggers"] if t and tag["begin"].startswith(t)),
                    begin=tag["begin"],
                    grammar=_with_json_options(tag.get("schema") or {}),
                    end=tag["end"] + "",
                )
                for tag in spec["structures"]
            ]
            are_tokens = all(tag.trigger in self._tokenizer.added_tokens for tag in tags)
            return StructTag.to_grammar(tags, assume_special=are_tokens)
        except (KeyError, TypeError, AttributeError, StopIteration, AssertionError):
            raise ValueError(
                "it needs triggers, and structures with a schema, an end and a begin that "
                "starts with a trigger"
            ) from None

    def _may_name_unknown_token(self, text: str) -> bool:
        for name in _TOKEN_REFERENCE.findall(text):
            by_id = re.fullmatch(r"<\[(\d{1,9})\]>", name)
            is_known_id = by_id and int(by_id[1]) < self._vocab_size
            if not is_known_id and name not in self._tokenizer.added_tokens:
                return True
        return False

    @cached_property
    def _grammar_tokenizer(self) -> "LLTokenizer":
        from treadle.runner.grammar import load_grammar_tokenizer

        return load_grammar_tokenizer(self._tokenizer.folder, self._vocab_size, self._eos_token_ids)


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


def _with_json_options(schema: object) -> dict[str, Any]:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(own := schema.get("x-guidance", {}), dict):
        raise ValueError("a schema and its x-guidance must be objects")
    return schema | {"x-guidance": own if "whitespace_flexible" in own else _JSON_OPTIONS | own}
