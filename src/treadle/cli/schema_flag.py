"""`--json-schema`: a file, or the schema itself."""

import json
from typing import Any

from treadle.args.user_files import is_decoded, read_lines
from treadle.errors import ConfigError, EngineError, RequestError
from treadle.launch.engine import Engine


def read_schema(written: str) -> dict[str, Any]:
    is_inline = written.lstrip().startswith("{")
    name = "--json-schema" if is_inline else written
    text = written if is_inline else "\n".join(map(str.rstrip, read_lines(written)))
    if not is_decoded(text):
        raise ConfigError(f"{name} is not UTF-8 text; save it as UTF-8")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    for wrapper in ("json_schema", "schema"):  # as in `response_format`, which would allow anything
        if isinstance(schema, dict) and "properties" not in schema:
            schema = schema.get(wrapper, schema)
    if not isinstance(schema, dict):
        raise ConfigError(f"{name} must hold a JSON object")
    return schema


def check_schema(engine: Engine, schema: dict[str, Any]) -> None:
    """Once, and not as the failure of every line. Compiling needs the model's vocabulary."""
    try:
        engine.generate(input_ids=[0], sampling_params={"json_schema": schema, "max_new_tokens": 1})
    except EngineError:
        raise
    except RequestError as error:
        raise ConfigError(error.message.replace("json_schema", "--json-schema", 1)) from None
