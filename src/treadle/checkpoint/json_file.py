"""A model's small JSON files."""

import json
from pathlib import Path
from typing import Any, overload

from treadle.errors import ModelError


@overload
def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]: ...
@overload
def read_json(path: Path, *, optional: bool = False, kind: type[list[Any]]) -> list[Any]: ...
def read_json(path: Path, *, optional: bool = False, kind: type[Any] = dict) -> Any:
    """Read a JSON object, or a list. An optional file that is missing reads as empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return kind()
        raise ModelError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(content, kind):
        raise ModelError(f"{path} does not hold a JSON {'object' if kind is dict else 'list'}")
    return content
