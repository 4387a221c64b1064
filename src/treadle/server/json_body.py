"""From a request's bytes to its JSON object."""

import codecs
import gc
import json
import math
from typing import Any

import msgspec

from treadle.errors import RequestError
from treadle.limits import MAX_JSON_DEPTH, MAX_JSON_OBJECTS, MAX_JSON_VALUES
from treadle.text.unicode import well_formed


def parse_object(body: bytes) -> dict[str, Any]:
    """Raises `RequestError`. An empty body is an empty object."""
    _check_size(body)
    try:
        content = _decode(body.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RequestError("the request body must be a JSON object")
    _check_depth(content)
    return content


def _check_size(body: bytes) -> None:
    """A parser holds the GIL until it ends, and `[],` takes 20 times its size once it is built."""
    if len(body) <= MAX_JSON_OBJECTS:
        return
    parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_JSON_OBJECTS + 2)
    # Text in strings does not count, except in UTF-16, whose quotes cannot be told by their bytes.
    syntax = body if b"\0" in body else b"".join(parts[::2])
    containers = syntax.count(b"[") + syntax.count(b"{")
    for count, limit, what in (
        (containers + len(parts) // 2, MAX_JSON_OBJECTS, "strings, lists and objects"),
        (containers + syntax.count(b","), MAX_JSON_VALUES, "values"),
    ):
        if count > limit:
            raise RequestError(f"the request body has more than {limit} {what}", status=413)


def _check_depth(content: object) -> None:
    """Templates and schemas are walked by recursion."""
    level = [content]
    for _ in range(MAX_JSON_DEPTH):
        if not (level := gc.get_referents(*level)):  # their items, with no Python loop
            return
    if any(isinstance(value, list | dict) for value in level):
        raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the request body is nested more than {MAX_JSON_DEPTH} deep")


def _decode(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:  # this one takes UTF-16 and lone surrogates, and says where a fault is
        return _cleaned(json.loads(body), "") if body.strip() else {}


def _cleaned(value: Any, path: str) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, list):
        return [_cleaned(item, path) for item in value]
    if isinstance(value, dict):
        named = {well_formed(key): item for key, item in value.items()}
        return {key: _cleaned(item, f"{path}.{key[:64]}") for key, item in named.items()}
    if isinstance(value, float) and not math.isfinite(value):
        name = path[1:] or "the request body"
        raise RequestError(f"{name} must be a finite number, not {value}", param=name)
    return value
