"""The OpenAPI document. It is imported and built when somebody first asks for it.

The routes read their bodies themselves, so nothing here runs for a request.
`tests/server/test_openapi.py` holds these schemas to the fields that they read and accept.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from treadle.server.openapi import chat, native
from treadle.server.openapi.shapes import BOOLEAN, STRING, TOKEN_ID, either, fields, integer
from treadle.version import treadle_version

_BODIES = native.BODIES | chat.BODIES
_ERROR = fields({"error": fields({"message": STRING})})
# These two also refuse in the shapes that SGLang's clients expect.
_OTHER_ERRORS: dict[str, dict[str, Any]] = {
    "/flush_cache": {"text/plain": {}},
    "/update_weights_from_disk": {
        "application/json": {
            "schema": either(_ERROR, fields({"success": BOOLEAN, "message": STRING}))
        }
    },
}


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=treadle_version(), routes=app.routes)
    # FastAPI's own components describe its 422 replies, which no route here gives.
    document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    document["security"] = [{"key": []}, {}]
    vocab_size = app.state.tokenizer_manager.model_config.vocab_size
    for path, operations in document["paths"].items():
        errors = {"application/json": {"schema": _ERROR}} | _OTHER_ERRORS.get(path, {})
        for operation in operations.values():
            operation["responses"] = {
                "200": {"description": "Success"},
                "default": {"description": "Why it was refused or failed", "content": errors},
            }
            if schema := _bound_token_ids(_BODIES.get(path), vocab_size):
                operation["requestBody"] = {
                    "required": "required" in schema or "anyOf" in schema,
                    "content": {"application/json": {"schema": schema}},
                }
    return document


def _bound_token_ids(part: Any, vocab_size: int) -> Any:
    if part is TOKEN_ID:
        return integer(0, vocab_size - 1)
    if isinstance(part, dict):
        return {key: _bound_token_ids(item, vocab_size) for key, item in part.items()}
    return [_bound_token_ids(item, vocab_size) for item in part] if isinstance(part, list) else part
