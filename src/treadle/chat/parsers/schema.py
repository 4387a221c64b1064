"""What a tool's JSON schema says about the type of each value, in whichever way it says it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Types = frozenset[str]  # empty if the schema does not say

_MAX_PARTS = 1024  # a value that more subschemas describe is read as if none did
_MAX_NESTING = 32  # of references and combinations
_SPELLINGS = {
    "string": ("string", "str", "text"),
    "integer": ("integer", "int"),
    "number": ("number", "float", "double"),
    "boolean": ("boolean", "bool"),
    "array": ("array", "list", "tuple"),
    "object": ("object", "dict"),
    "null": ("null", "nonetype"),
}
_TYPE_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}


class Schema:
    """The subschemas, any of which may describe one value."""

    def __init__(self, root: Any = None, nodes: list[Any] | None = None) -> None:
        self._root = root
        self._nodes = [root] if nodes is None else nodes
        self._children: dict[tuple[int, ...], Schema] = {}

    @cached_property
    def types(self) -> Types:
        known: dict[int, Types] = {}
        return _union(self._types(node, known) for node in self._nodes if self._parts)

    @cached_property
    def properties(self) -> dict[str, None]:
        """The names that an object's schema lists, in order."""
        return {key: None for part in self._parts for key in _get(part, "properties", dict)}

    @cached_property
    def listed_strings(self) -> set[str]:
        return {value for part in self._parts for value in _values(part) if isinstance(value, str)}

    def member(self, key: str) -> "Schema":
        if key in self.properties:
            return self._child(_get(part, "properties", dict).get(key) for part in self._parts)
        if any("patternProperties" in part for part in self._parts):
            return Schema()  # a client's regex could take any time to run
        return self._child(part.get("additionalProperties") for part in self._parts)

    def item(self, index: int) -> "Schema":
        def item_of(part: dict[str, Any]) -> Any:
            leading = _get(part, "prefixItems", list) or _get(part, "items", list)
            return leading[index] if index < len(leading) else part.get("items")

        return self._child(map(item_of, self._parts))

    def _child(self, candidates: Iterable[Any]) -> "Schema":
        nodes = [node for node in candidates if isinstance(node, dict)]
        return self._children.setdefault(tuple(map(id, nodes)), Schema(self._root, nodes))

    @cached_property
    def _parts(self) -> list[dict[str, Any]]:
        """The nodes, and all that they refer to or combine."""
        parts: dict[int, dict[str, Any]] = {}
        pending = self._nodes[::-1]
        while pending and len(parts) <= _MAX_PARTS:
            if isinstance(node := pending.pop(), dict) and id(node) not in parts:
                parts[id(node)] = node
                pending += reversed([*self._all_of(node), *_any_of(node)])
        return list(parts.values()) if len(parts) <= _MAX_PARTS else []

    def _types(self, node: Any, known: dict[int, Types], depth: int = 0) -> Types:
        if not isinstance(node, dict) or id(node) in known or depth > _MAX_NESTING:
            return known.get(id(node), Types())
        known[id(node)] = Types()  # for a schema that refers to itself
        limits = [
            _named_types(_get(node, "type", list) or [node.get("type")]),
            _named_types(type(value).__name__ for value in _values(node)),
            _union(self._types(option, known, depth + 1) for option in _any_of(node)),
            *(self._types(part, known, depth + 1) for part in self._all_of(node)),
        ]
        implied = Types(name for keyword, name in _IMPLIED_TYPES.items() if keyword in node)
        types = Types.intersection(*(list(filter(None, limits)) or [implied]))
        known[id(node)] = types | {"null"} if types and node.get("nullable") else types
        return known[id(node)]

    def _all_of(self, node: dict[str, Any]) -> list[Any]:
        reference = _get(node, "$ref", str)
        target = self._root if reference.startswith("#") else None
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return [target, *_get(node, "allOf", list)]


def _get(node: dict[str, Any], keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is malformed: nothing has checked this schema."""
    return value if isinstance(value := node.get(keyword), kind) else kind()


def _any_of(node: dict[str, Any]) -> list[Any]:
    return [*_get(node, "anyOf", list), *_get(node, "oneOf", list)]


def _values(node: dict[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else [*_get(node, "enum", list)]


def _named_types(spellings: Iterable[Any]) -> Types:
    names = {_TYPE_NAMES.get(it.lower(), "") for it in spellings if isinstance(it, str)} - {""}
    return Types(names | {"integer"} if "number" in names else names)


def _union(options: Iterable[Types]) -> Types:
    listed = list(options)
    return Types().union(*listed) if all(listed) else Types()
