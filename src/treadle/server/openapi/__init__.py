"""The OpenAPI document. It is imported and built when somebody first asks for it.

The routes read their bodies themselves, so nothing here runs for a request.
`tests/server/test_openapi.py` holds these schemas to the fields that they read and accept.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from treadle.server.openapi import chat, native
from treadle.server.openapi.shapes import STRING, fields
from treadle.text.operations import treadle_version

_BODIES = native.BODIES | chat.BODIES
_ERROR = {
    "description": "Why the request was refused or failed",
    "content": {"application/json": {"schema": fields({"error": fields({"message": STRING})})}},
}


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=treadle_version(), routes=app.routes)
    # FastAPI's own components describe its 422 replies, which no route here gives.
    document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    document["security"] = [{"key": []}, {}]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            success = {"description": "Success"}
            operation["responses"] = {"200": success, "default": _ERROR}
            if schema := _BODIES.get(path):
                operation["requestBody"] = {
                    "required": "required" in schema or "anyOf" in schema,
                    "content": {"application/json": {"schema": schema}},
                }
    return document
