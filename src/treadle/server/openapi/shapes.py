"""Short ways to write JSON schemas, and the fields that several APIs share."""

from collections.abc import Mapping
from typing import Any

from treadle import limits

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}


def fields(required: Mapping[str, Schema] | None = None, /, **optional: Schema) -> Schema:
    """An object. An optional field may be null, and unknown ones are allowed."""
    nullable = {name: either(schema, {"type": "null"}) for name, schema in optional.items()}
    schema = OBJECT | {"properties": {**(required or {}), **nullable}}
    return schema | {"required": list(required)} if required else schema


def either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def one_of(*words: str) -> Schema:
    return STRING | {"enum": list(words)}


def list_of(item: Schema, most: int | None = None, least: int | None = None) -> Schema:
    return _given(type="array", items=item, minItems=least, maxItems=most)


def one_or_list(item: Schema, most: int = limits.MAX_SEQUENCES, least: int = 1) -> Schema:
    return either(item, list_of(item, most, least))


def integer(low: int, high: int | None = None) -> Schema:
    return _given(type="integer", minimum=low, maximum=high)


def number(low: float, high: float) -> Schema:
    return {"type": "number", "minimum": low, "maximum": high}


def text(most: int | None = None, least: int | None = None) -> Schema:
    return _given(type="string", minLength=least, maxLength=most)


def _given(**keywords: Any) -> Schema:
    return {name: value for name, value in keywords.items() if value is not None}


NAME = text(limits.MAX_NAME_CHARS)
TOKEN_ID = integer(0)
PROMPT_TEXT = text(least=1)
PROMPT_IDS = list_of(TOKEN_ID, least=1)
PRIORITY = integer(-(2**63), 2**63 - 1)
SEED = integer(-(2**63), 2**64 - 1)
COUNT = integer(0)
N = integer(1, limits.MAX_N)
TOP_LOGPROBS = integer(0, limits.MAX_TOP_LOGPROBS)
STOP = one_or_list(text(limits.MAX_STOP_CHARS), limits.MAX_STOPS, 0)
GRAMMAR = text(limits.MAX_GRAMMAR_CHARS, 1)
SAMPLING: dict[str, Schema] = {
    "temperature": number(0, 1e6),
    "top_p": number(0, 1),
    "top_k": integer(-1),
    "min_p": number(0, 1),
    "seed": SEED,
    "logit_bias": OBJECT
    | {"propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": number(-1e30, 1e30)},
    "frequency_penalty": number(-2, 2),
    "presence_penalty": number(-2, 2),
    "repetition_penalty": number(0.001, 1000),
    "stop_token_ids": list_of(TOKEN_ID, limits.MAX_STOP_TOKEN_IDS),
    "stop_regex": one_or_list(text(limits.MAX_STOP_CHARS), limits.MAX_STOP_REGEXES, 0),
    "no_stop_trim": BOOLEAN,
    "ignore_eos": BOOLEAN,
    "skip_special_tokens": BOOLEAN,
    "json_schema": either(OBJECT, GRAMMAR | {"examples": ['{"type": "boolean"}']}),
    "regex": GRAMMAR,
    "ebnf": GRAMMAR | {"examples": ['root ::= "yes" | "no"']},
    "custom_params": OBJECT,
}
