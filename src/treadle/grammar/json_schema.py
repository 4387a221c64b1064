"""From a JSON schema as pydantic, zod and people write it to one that llguidance compiles."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import quote, unquote

from llguidance import LLMatcher

from treadle.grammar import formats
from treadle.grammar.patterns import rewrite_pattern

# Of one object. Compiling recurses once for each, and a mask weighs each pair of optional ones.
MAX_PROPERTIES = 5000
MAX_OPTIONAL_PROPERTIES = 1000

Schema = dict[str, Any]
# What becomes of a keyword that no grammar can enforce. A strict tool is refused. An answer skips
# those that libraries emit for their types, and is refused for others. A lenient tool skips all.
Mode = Literal["strict", "answer", "lenient"]

_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_CHILDREN = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_COMMENTS = ("title", "description", "default", "examples", "$comment")
_LOWER_BOUNDS, _UPPER_BOUNDS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_LARGEST_BOUND = 9 * 10**18  # llguidance counts in 64 bits
_SMALLEST_BOUND = 1e-30  # and nests a group for each decimal place


def adapt_schema(schema: Schema, mode: Mode) -> Schema:
    """Raises `ValueError` for some faults, and leaves the others for llguidance to name."""
    options = {"coerce_one_of": mode != "strict"} | schema.get("x-guidance", {})
    adapter = _Adapter(schema, mode)
    adapted: Schema = adapter.adapt(schema) or {k: schema[k] for k in schema.keys() & {"not"}}
    if mode == "lenient" and not _compiles(adapted | {"x-guidance": options}):
        repaired = adapter.repair(adapted)
        kinds = [repaired, {"type": repaired.get("type", "object")}]
        adapted = next(kind for kind in kinds if _compiles(kind | {"x-guidance": options}))
    return adapted | {"x-guidance": options}


class _Adapter:
    def __init__(self, root: Schema, mode: Mode) -> None:
        self._root, self._mode = root, mode

    def adapt(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if self._is_anything(node.get("not")):  # zod's never and undefined
            return False
        node = _map_children({k: v for k, v in node.items() if k not in _COMMENTS}, self.adapt)
        if self._mode != "strict":
            node.pop("uniqueItems", None)
        for step in (self._names, self._string, self._size, _bounds, _tag, _nullable, _reference):
            try:
                node = step(node)
            except (TypeError, AttributeError, KeyError):
                continue  # a keyword has the wrong type, which llguidance will say
        return node

    def repair(self, node: Any) -> Schema:
        """Leave out each keyword that is malformed, unknown or at odds with the earlier ones."""
        if not isinstance(node, dict):
            return {}
        node = _map_children(node, lambda child: child is not False and self.repair(child))
        outline = _map_children(node, lambda child: child is not False and {})
        kept: Schema = {}
        for key in sorted(node.keys() - {"$ref"}, key=lambda key: (key != "type", key)):
            if _compiles(kept | {key: outline[key], "x-guidance": {"coerce_one_of": True}}):
                kept[key] = outline[key]
        if self._target(node) is not None:
            kept["$ref"] = None
        return {key: value for key, value in node.items() if key in kept}

    def _target(self, node: Schema) -> Any:
        """What a `$ref` within this document points to, or None."""
        document, *path = str(node.get("$ref")).split("/")
        target: Any = self._root
        try:
            for part in path:
                key = unquote(part).replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return target if document == "#" else None

    def _is_anything(self, node: Any) -> bool:
        if isinstance(node, dict) and isinstance(target := self._target(node), dict):
            return all(kind in str(target.get("type")) for kind in ("string", "number", "array"))
        return node in ({}, True)

    def _names(self, node: Schema) -> Schema:
        """Say with `properties` or `patternProperties` which keys a record may have."""
        if "propertyNames" not in node:
            is_record = node.get("patternProperties") and not node.keys() & {"properties", "allOf"}
            return {"additionalProperties": False} | node if is_record else node
        rest = {key: value for key, value in node.items() if key != "propertyNames"}
        names = node["propertyNames"]
        names = {} if names is True else (self._target(names) or {}) | names
        options = [o.get("enum", [o.get("const")]) for o in names.get("anyOf", [names])]
        keys, closed = (
            [key for option in options for key in option],
            {"additionalProperties": False},
        )
        if None not in keys:
            return _and(rest, closed | {"properties": {str(key): {} for key in keys}})
        if (pattern := self._key_pattern(names)) and "patternProperties" not in node:
            return _and(rest, closed | {"patternProperties": {pattern: {}}})
        says_more = self._string(names).keys() - {"type", "$ref", *_COMMENTS}
        return node if says_more and self._mode == "strict" else rest

    def _key_pattern(self, names: Schema) -> str | None:
        if "pattern" in names:
            return next(iter(self._patterns(names["pattern"])), None)
        if names.get("format") in formats.PATTERNS:
            return f"^({formats.PATTERNS[names['format']]})$"
        if names.keys() & {"minLength", "maxLength"}:
            return f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        return None

    def _string(self, node: Schema) -> Schema:
        if not node.keys() & {"pattern", "format", "contentEncoding"}:
            return node
        name = node.get("contentEncoding") or node.get("format")
        patterns = self._patterns(node["pattern"]) if "pattern" in node else []
        if name in formats.PATTERNS and not patterns:
            patterns = [f"^({formats.PATTERNS[name]})$"]
        node = {key: value for key, value in node.items() if key != "pattern"}
        if node.get("format") not in formats.BUILT_IN:
            node.pop("format", None)
        for pattern in patterns[1:]:
            node = _and(node, {"pattern": pattern})
        return node | {"pattern": patterns[0]} if patterns else node

    def _patterns(self, pattern: str) -> list[str]:
        if _compiles({"pattern": pattern}):
            return [pattern]
        try:
            patterns, is_exact = rewrite_pattern(pattern)
            usable = [one for one in patterns if _compiles({"pattern": one})]
            if usable != patterns:
                re.compile(pattern)  # it may be valid all the same, as with a $ in a group
        except (re.error, ValueError):
            return [] if self._mode == "lenient" else [pattern]
        return usable if (is_exact and usable == patterns) or self._mode != "strict" else [pattern]

    def _size(self, node: Schema) -> Schema:
        names = node["properties"].keys()
        required = node.get("required") or []
        for count, limit, what in [
            (len(names), MAX_PROPERTIES, "properties"),
            (len(names - required), MAX_OPTIONAL_PROPERTIES, "optional properties"),
        ]:
            if count > limit and self._mode == "lenient":
                return {"type": "object"} | {k: node[k] for k in _DEFINITIONS if k in node}
            if count > limit:
                raise ValueError(f"an object has {count} {what}, and the limit is {limit}")
        return node


def _and(node: Schema, other: Schema) -> Schema:
    """Nothing in the node moves, as a `$ref` may point into it."""
    return node | {"allOf": [*node.get("allOf", []), other]}


def _bounds(node: Schema) -> Schema:
    """Bounds such as the range of a float are narrowed to what llguidance can count to."""
    lower = {key: max(node[key], -_LARGEST_BOUND) for key in _LOWER_BOUNDS & node.keys()}
    upper = {key: min(node[key], _LARGEST_BOUND) for key in _UPPER_BOUNDS & node.keys()}
    lower |= {key: _SMALLEST_BOUND for key in lower if 0 < lower[key] < _SMALLEST_BOUND}
    upper |= {key: -_SMALLEST_BOUND for key in upper if 0 < -upper[key] < _SMALLEST_BOUND}
    return node | lower | upper


def _tag(node: Schema) -> Schema:
    """pydantic needs a union's tag even if it has a default, and so is not `required`."""
    required = {"required": [node["discriminator"]["propertyName"]]}
    rest = {key: value for key, value in node.items() if key != "oneOf"}
    return _and(rest, {"anyOf": [{"allOf": [branch, required]} for branch in node["oneOf"]]})


def _reference(node: Schema) -> Schema:
    """zod does not escape the names of definitions."""
    return node | {"$ref": quote(node["$ref"], safe="#/:$%")}


def _nullable(node: Schema) -> Schema:
    """OpenAPI 3.0's way to allow null."""
    if node.get("nullable") is True and isinstance(node.get("type"), str):
        return node | {"type": [node["type"], "null"]}
    return node


def _map_children(node: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(node)
    for key, value in node.items():
        if key in _MAPS and isinstance(value, dict):
            changed[key] = {name: change(child) for name, child in value.items()}
        elif key in _CHILDREN:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
