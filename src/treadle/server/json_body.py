"""From a request's bytes to its JSON object."""

import json
import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from treadle.errors import RequestError
from treadle.limits import MAX_JSON_DEPTH, MAX_JSON_OBJECTS, MAX_JSON_VALUES
from treadle.text.unicode import well_formed

_PIECE_BYTES = 2**16
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # read as signed
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def parse_object(body: bytes) -> dict[str, Any]:
    """Raises `RequestError`. An empty body is an empty object."""
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
        _check_size(body)
        content = _decode(body)
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RequestError("the request body must be a JSON object")
    return content


def _check_size(body: bytes) -> None:
    """A parser holds the GIL until it ends, so what it would build is counted first."""
    if len(body) <= _PIECE_BYTES and body.count(b"{") + body.count(b"[") <= MAX_JSON_DEPTH:
        return
    values = objects = depth = 0
    for syntax, strings in _outside_strings(body):
        steps = syntax.translate(_DEPTH_STEPS, _NOT_BRACKETS)
        depths = list(accumulate(memoryview(steps).cast("b"), initial=depth))
        if max(depths) > MAX_JSON_DEPTH:
            raise RequestError(f"the request body is nested more than {MAX_JSON_DEPTH} deep")
        depth = depths[-1]
        values += syntax.count(b",") + steps.count(1)
        objects += strings + steps.count(1)
        for count, limit, what in (
            (objects, MAX_JSON_OBJECTS, "strings, lists and objects"),
            (values, MAX_JSON_VALUES, "values"),
        ):
            if count > limit:
                raise RequestError(f"the request body has more than {limit} {what}", status=413)


def _outside_strings(body: bytes) -> Iterator[tuple[bytes, int]]:
    """Piece by piece: what is left without the strings, and how many strings start there."""
    is_inside, open_escape = False, b""
    for start in range(0, len(body), _PIECE_BYTES):
        piece = (open_escape + body[start : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[is_inside::2]), (len(parts) - is_inside) // 2
        is_inside ^= len(parts) % 2 == 0


def _decode(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:  # the slow road takes lone surrogates, and says where a fault is
        return _cleaned(json.loads(body.decode(errors="surrogatepass")), "") if body.strip() else {}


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
