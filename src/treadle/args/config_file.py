"""`--config FILE`: flags as a YAML mapping."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from treadle.args.flags import Flag, dashed
from treadle.args.unknown_flags import find_flag
from treadle.args.user_files import is_decoded, read_lines
from treadle.errors import ConfigError

_BOOLEANS = dict.fromkeys(("true", "yes", "on"), "true")
_BOOLEANS |= dict.fromkeys(("false", "no", "off"), "false")
# One file serves every command, so beside an engine's flags it may hold these of its clients.
CLIENT_FLAGS = [
    Flag(field, kind, optional=True, default=None)
    for field, kind in {
        **dict.fromkeys(("url", "system"), str),
        **dict.fromkeys(("max_new_tokens", "top_k", "seed"), int),
        **dict.fromkeys(("temperature", "top_p"), float),
        "stop": list[str],
    }.items()
]


def read_config_file(path: str, flags: list[Flag]) -> dict[str, Any]:
    """The values of these flags and `CLIENT_FLAGS`, by field. A null is as good as no key."""
    values: dict[str, Any] = {}
    flags = [*CLIENT_FLAGS, *flags]  # a plug-in's flag of the same name wins
    for key, value in _entries(path):
        try:
            flag = find_flag(dashed(str(key.value).strip().lstrip("-")), flags)
            if flag.field in values:
                raise ConfigError(f"{flag.name} is set twice")
            written = _as_written(value, is_json=flag.is_json)
            if written is None and flag.secret:
                raise ConfigError(f"{flag.name} is empty: give it a value or remove the line")
            values[flag.field] = None if written is None else flag.parse(written)
        except ConfigError as error:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return {field: value for field, value in values.items() if value is not None}


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    lines = read_lines(path)
    for number, line in enumerate(lines, start=1):
        if not is_decoded(line):
            raise ConfigError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8")
    # YAML refuses some blanks that people cannot see: tabs at a line's end, and the no-break
    # spaces that text from a web page has around its keys.
    text = "\n".join(line.rstrip() for line in lines)
    text = re.sub(r"(?m)^[-\w\xa0 ]*:?[\xa0 ]+", lambda key: key[0].replace("\xa0", " "), text)
    try:
        documents = list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r" '[^']{2,}'$", "", error.problem or "")
        raise ConfigError(f"{path}, line {number}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    documents = [document for document in documents if not _is_null(document)]
    if not all(isinstance(document, yaml.MappingNode) for document in documents):
        raise ConfigError(f"{path} must hold lines like 'port: 8000'")
    return [entry for document in documents for entry in document.value]


def _as_written(node: yaml.Node, is_json: bool, depth: int = 0) -> Any:
    """Scalars stay text, for the flag to type: YAML would read a key of 0123 as the number 83."""
    if depth > 8:
        raise ConfigError("the value is nested too deeply")
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item, is_json, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _as_written(it, is_json, depth + 1) for key, it in node.value}
    if is_json and depth and not node.style:  # type: ignore[attr-defined]
        with suppress(ValueError):  # no flag types these, and the text "false" would be true
            return json.loads(_BOOLEANS.get(node.value.lower()) or node.value)
    return None if _is_null(node) else node.value


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
