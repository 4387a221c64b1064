"""From each kind of constraint to llguidance's own grammars."""

import json
import re
from typing import Annotated, Any

import msgspec
from llguidance import grammar_from
from llguidance.gbnf_to_lark import is_lark_syntax

from treadle.grammar.gbnf import gbnf_to_lark
from treadle.grammar.json_schema import Schema, adapt_schema
from treadle.grammar.lark import ANY_TEXT, LarkBuilder, literal, map_schemas

# Unbounded, a model can fill its whole reply with white space. This allows deep indentation.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: Any = None


class _StructuralTag(msgspec.Struct):
    triggers: list[str]
    structures: Annotated[list[_Structure], msgspec.Meta(min_length=1)]


def translate(kind: str, text: str, added_tokens: dict[str, int]) -> dict[str, Any]:
    match kind:
        case "json_schema":
            return {"json_schema": _answer_schema(json.loads(text))}
        case "regex":
            return dict(json.loads(grammar_from("regex", text))["grammars"][0])
        case "structural_tag":
            text = _structural_tag(text, added_tokens)
        case "ebnf" if re.search(r"root\s*::=", text) or not is_lark_syntax(text):
            text = gbnf_to_lark(text, added_tokens)
    return {"lark_grammar": text}


def translate_frame(frame: str) -> dict[str, Any]:
    return {"lark_grammar": map_schemas(frame, _tool_schema)}


def _structural_tag(text: str, added_tokens: dict[str, int]) -> str:
    spec = msgspec.json.decode(text, type=_StructuralTag)
    lark = LarkBuilder({t: added_tokens[t] for t in spec.triggers if t in added_tokens})
    options = []
    for tag in spec.structures:
        if not (trigger := next((t for t in spec.triggers if t and tag.begin.startswith(t)), "")):
            raise ValueError(f"the begin {tag.begin!r} starts with no trigger")
        head = f"{lark.anything_through(trigger)} {literal(tag.begin.removeprefix(trigger))}"
        options.append(f"{head} {lark.json(_answer_schema(tag.schema or {}))} {literal(tag.end)}")
    return lark.grammar(f"{lark.one_of(options)}* {ANY_TEXT}")


def _answer_schema(schema: object) -> Schema:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(own := schema.get("x-guidance", {}), dict):
        raise ValueError("a schema and its x-guidance must be objects")
    options = own if "whitespace_flexible" in own else _JSON_OPTIONS | own
    return adapt_schema(schema | {"x-guidance": options}, "answer")


def _tool_schema(schema: Schema) -> Schema:
    is_lenient = schema.get("x-guidance", {}).get("lenient")
    return adapt_schema(schema, "lenient" if is_lenient else "strict")
