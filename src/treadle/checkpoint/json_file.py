"""A model's small JSON files."""

import json
from pathlib import Path
from typing import Any

from treadle.errors import ModelError


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a JSON object. An optional file that is missing reads as empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ModelError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content
