"""Schemas as pydantic, zod and people write them."""

import datetime
import enum
import ipaddress
import itertools
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from treadle.grammar.json_schema import MAX_OPTIONAL_PROPERTIES, MAX_PROPERTIES
from treadle.grammar.lark import LarkBuilder


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


def tool(follower, schema, strict):
    lark = LarkBuilder({})
    return follower.start("", "", lark.grammar(lark.arguments(schema, strict)))


@pytest.mark.parametrize(
    "annotation",
    [
        *(pathlib.Path, bytes, pydantic.SecretStr, pydantic.Base64Bytes),
        *(pydantic.UUID4, datetime.date, datetime.datetime, datetime.time),
        *(ipaddress.IPv6Address, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
        *(set[int], frozenset[Color], tuple[int, str], dict[Color, int], dict[uuid.UUID, None]),
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], None],
        dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], int],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Annotated[float, pydantic.Field(ge=-1e300, le=1e300)],
        Annotated[float, pydantic.Field(gt=1e-300, lt=1)],
    ],
    ids=str,
)
def test_pydantic_takes_any_reply_to_its_schema(follower, annotation):
    adapter = pydantic.TypeAdapter(annotation)
    matcher = follower.start("json_schema", adapter.json_schema())
    for seed in range(5):
        adapter.validate_json(follower.random_reply(matcher, seed))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        {"type": "object", "propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]}},
        {"type": "object", "propertyNames": {"pattern": r"^\d$"}, "additionalProperties": {}},
        {"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "null"}]}, "maxItems": 2},
        {"type": "string", "format": "cuid", "pattern": "^c[a-z]{6}$"},
        {"type": "string", "format": "email", "maxLength": 12},
        {"$ref": "#/$defs/my größe~1x", "$defs": {"my größe/x": {"type": "null"}}},
        {
            "anyOf": [{"not": {"$ref": "#/definitions/any"}}, {"type": "null"}],
            "definitions": {"any": {"type": ["string", "number", "boolean", "array", "null"]}},
        },
    ],
    ids=json.dumps,
)
def test_any_reply_fits_what_zod_emits(follower, schema):
    matcher = follower.start("json_schema", schema)
    for seed in range(5):
        jsonschema.validate(json.loads(follower.random_reply(matcher, seed)), schema)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)[a-z.]+$",
        r"^(?!\.)(?!.*\.\.)[a.]*1$",
        r"^(?!a\.)(?!.*1).+$",
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?=.*a)(?=.*\d)(?=.{1,2}$).+$",
        r"^[^\0]*\Z",
        r"^[a[]{,2}\<?{?$",
    ],
)
def test_a_pattern_in_another_dialect_is_enforced_even_in_a_strict_tool(follower, pattern):
    matcher = tool(follower, {"type": "string", "pattern": pattern}, strict=True)
    for text in map("".join, itertools.product(["", "a", ".", "1"], repeat=3)):
        assert follower.matches(matcher, f'"{text}"') == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("pattern", [r"^(a)\1$", r"^a(?!b)a\b$", r"^(a$)?a*$"])
def test_an_assertion_that_no_grammar_can_hold_refuses_only_a_strict_tool(follower, pattern):
    schema = {"type": "string", "pattern": pattern}
    assert follower.matches(follower.start("json_schema", schema), '"aa"')
    assert follower.matches(tool(follower, schema, strict=False), '"aa"')
    with pytest.raises(ValueError, match=r"regex|lookaround"):
        tool(follower, schema, strict=True)


@pytest.mark.parametrize(
    "flawed",
    [
        "string",
        {"type": "text"},
        {"type": "string", "pattern": "("},
        {"type": "string", "pattern": "(?=a"},
        {"type": "string", "pattern": 5, "format": []},
        {"type": "string", "required": True, "maxLength": "9"},
        {"type": "string", "minLength": 1, "maxLength": 0},
        {"type": "string", "not": {"const": "b"}},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"enum": []},
        {"anyOf": [{"type": "string", "minLength": -1}, {"type": "null"}]},
    ],
    ids=json.dumps,
)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(follower, flawed):
    schema = {
        "type": "object",
        "properties": {"a": flawed, "n": {"$ref": "#/$defs/n"}},
        "required": ["a", "n"],
        "$defs": {"n": {"type": "integer", "maximum": 5}},
    }
    matcher = tool(follower, schema, strict=False)
    assert follower.matches(matcher, '{"a": "", "n": 5}')
    assert not follower.matches(matcher, '{"a": "", "n": 6}')
    with pytest.raises(ValueError, match="frame"):
        tool(follower, schema, strict=True)
    with pytest.raises(ValueError, match="answer"):
        follower.compile("json_schema", schema)


def test_a_reference_may_point_into_a_record(follower):
    record = {"propertyNames": {"enum": ["a"]}, "additionalProperties": {"const": 1}}
    properties = {"r": record, "s": {"$ref": "#/properties/r/additionalProperties"}}
    matcher = follower.start("json_schema", {"properties": properties})
    assert follower.matches(matcher, '{"r": {"a": 1}, "s": 1}')
    assert not follower.matches(matcher, '{"r": {"a": 2}}')


def test_a_strict_tool_may_have_a_tagged_union(follower):
    union = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    matcher = tool(follower, pydantic.TypeAdapter(union).json_schema(), strict=True)
    assert follower.matches(matcher, '{"kind": "dog"}') and not follower.matches(matcher, "{}")


def test_a_refusal_does_not_quote_the_grammar_that_the_server_wrote(follower):
    with pytest.raises(ValueError, match=r'valid: failed to compile .*\["uniqueItems"\]$'):
        tool(follower, {"type": "array", "uniqueItems": True}, strict=True)


def test_properties_may_have_the_names_of_keywords(follower):
    names = ["description", "not", "pattern", "uniqueItems"]
    schema = {"properties": {name: {"const": {"title": 1}} for name in names}, "required": names}
    text = json.dumps({name: {"title": 1} for name in names})
    assert follower.matches(follower.start("json_schema", schema), text)


def wide(count, required):
    names = [f"p{number}" for number in range(count)]
    properties = {name: {"type": "null"} for name in names}
    return {"type": "object", "properties": properties, "required": names if required else []}


def test_an_object_at_the_limit_can_be_followed_to_its_end(follower):
    matcher = follower.start("json_schema", wide(MAX_OPTIONAL_PROPERTIES, required=False))
    for token_id in follower.tokenizer.encode('{"p0": null, "p1": null, "p999": null, "x": 1}'):
        assert token_id in follower.allowed(matcher)
        matcher.consume(token_id)
    assert matcher.is_finished and not matcher.error


@pytest.mark.parametrize("required", [True, False])
def test_a_wider_one_is_refused_with_the_limit(follower, required):
    limit = MAX_PROPERTIES if required else MAX_OPTIONAL_PROPERTIES
    schema = wide(limit + 1, required)
    with pytest.raises(
        ValueError, match=rf"has {limit + 1} .*properties, and the limit is {limit}"
    ):
        follower.compile("json_schema", schema)
    assert follower.matches(tool(follower, schema, strict=False), '{"p0": null}')
