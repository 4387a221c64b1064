"""The short-lived process that translates and tries out one grammar: JSON in, JSON out.

A grammar can overflow llguidance's stack, fill memory or take minutes, and only a process can be
ended. This one has less stack and memory than the one for masks, so what passes here is safe there.
"""

import json
import os
import signal
import sys
import threading
from typing import Any

from llguidance import (
    LLMatcher,
    LLParserLimits,
    LLTokenizer,
    StructTag,
    TokenizerWrapper,
    grammar_from,
)

from treadle.system import limit_growth, prefer_as_oom_victim

# Unbounded, a model can fill its whole reply with white space. This allows deep indentation.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_STACK_BYTES = 2 * 2**20


class _StandInTokenizer:
    """Single bytes, and the model's added tokens under their ids. The real one loads slowly."""

    bos_token_id = None

    def __init__(self, vocab_size: int, added_tokens: dict[str, int]) -> None:
        self.tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        for text, token_id in added_tokens.items():
            if token_id < vocab_size:
                self.tokens[token_id] = text.encode()
                self.special_token_ids.append(token_id)
        self._first_byte = vocab_size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def check(job: dict[str, Any]) -> dict[str, str]:
    """Return the grammar's `source`, or a `problem` and the `part` that has it."""
    stand_in = _StandInTokenizer(job["vocab_size"], job["added_tokens"])
    tokenizer = LLTokenizer(TokenizerWrapper(stand_in), slices=[])
    grammars: list[dict[str, Any]] = []
    part = "answer"
    try:
        if job["kind"]:
            grammars = _translate(job["kind"], job["text"], job["added_tokens"])
            grammars[0]["name"] = "answer"
            source = _validated(grammars, tokenizer)
        if job["frame"]:
            part = "frame"
            source = _validated([{"lark_grammar": job["frame"]}, *grammars], tokenizer)
    except (ValueError, RecursionError) as error:
        return {"part": part, "problem": " ".join(str(error).split())[:400]}
    return {"source": source}


def _validated(grammars: list[dict[str, Any]], tokenizer: LLTokenizer) -> str:
    source = json.dumps({"grammars": grammars})
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return source


def _translate(kind: str, text: str, added_tokens: dict[str, int]) -> list[dict[str, Any]]:
    if kind == "json_schema":
        return [{"json_schema": _with_json_options(json.loads(text))}]
    if kind == "lark":
        return [{"lark_grammar": text}]
    if kind == "structural_tag":
        source = _structural_tag(json.loads(text), added_tokens)
    else:
        source = grammar_from("regex" if kind == "regex" else "ebnf", text)
    return json.loads(source)["grammars"] if source[0] == "{" else [{"lark_grammar": source}]


def _structural_tag(spec: Any, added_tokens: dict[str, int]) -> str:
    try:
        tags = [
            StructTag(
                trigger=next(t for t in spec["triggers"] if t and tag["begin"].startswith(t)),
                begin=tag["begin"],
                grammar=_with_json_options(tag.get("schema") or {}),
                end=tag["end"],
            )
            for tag in spec["structures"]
        ]
        are_tokens = all(tag.trigger in added_tokens for tag in tags)
        return StructTag.to_grammar(tags, assume_special=are_tokens)
    except (KeyError, TypeError, AttributeError, StopIteration, AssertionError):
        raise ValueError(
            "it needs triggers, and structures with a schema, an end and a begin that starts "
            "with a trigger"
        ) from None


def _with_json_options(schema: object) -> dict[str, Any]:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(own := schema.get("x-guidance", {}), dict):
        raise ValueError("a schema and its x-guidance must be objects")
    return schema | {"x-guidance": own if "whitespace_flexible" in own else _JSON_OPTIONS | own}


def _report(job: dict[str, Any]) -> None:
    try:
        json.dump(check(job), sys.stdout)
    except MemoryError:
        os.abort()  # as llguidance does


def main() -> None:
    job = json.load(sys.stdin)
    signal.alarm(job["seconds"])  # it ends even if its parent is gone
    os.nice(5)
    prefer_as_oom_victim()
    limit_growth(job["bytes"])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report, args=[job]).start()


if __name__ == "__main__":
    main()
