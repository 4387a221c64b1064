"""What the tool-call formats share in writing and reading JSON."""

import json
from typing import Any

from treadle.chat.conversation import Tool

ANNOTATIONS = {"$schema", "type", "description", "title", "default", "examples"}


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def listed_properties(schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]] | None:
    """An object's properties and the required ones, or None unless those are among these."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return None
    is_listed = all(isinstance(key, str) and key in properties for key in required)
    return (properties, required) if is_listed else None


def closed_properties(schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]] | None:
    """The same, or None unless they are all that the schema says and allows."""
    structure = schema.keys() - ANNOTATIONS - {"properties", "required"}
    is_closed = structure == {"additionalProperties"} and schema["additionalProperties"] is False
    return listed_properties(schema) if is_closed else None


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """The tool's schema, closed to arguments that it does not list, which small models invent."""
    schema = {key: value for key, value in tool.parameters.items() if value is not None}
    if not schema:
        schema["properties"] = {}
    if listed_properties(schema) and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        schema.setdefault("additionalProperties", False)
    return {"type": "object"} | schema
