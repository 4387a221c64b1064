"""The input of `generate` and `embed`, from text or JSON Lines. A bad line spoils only itself."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from treadle.args.user_files import is_decoded, iter_lines
from treadle.text.unicode import well_formed

PROMPT_KEYS = ("prompt", "text", "input_ids", "messages")
_TELLING_LINES = 256
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# An object or an array of them, perhaps under a comment or a code fence.
_JSON_START = re.compile(r'(?:(?://|```).*\n)*\s*(?:\[\s*)?\{\s*"')
# JSON allows these as they are, but some readers of JSON Lines split at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@dataclass(frozen=True)
class Job:
    """One prompt, or the reason why its line holds none."""

    line: int
    record: dict[str, Any] = field(default_factory=dict)  # as it was written
    error: str | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """The record without its nulls, and with its keys in one spelling."""
        return {k.strip().lower(): v for k, v in self.record.items() if v is not None}

    @property
    def is_batch_line(self) -> bool:
        """Whether it is a request of OpenAI's Batch API, or meant as one."""
        keys = self.fields.keys()
        return keys.isdisjoint(PROMPT_KEYS) and not keys.isdisjoint(("body", "custom_id"))


def iter_jobs(path: str, file_format: str | None = None) -> Iterator[Job]:
    """One job for each line that is not blank. Without a format, its name or start decides."""
    rest = ((n, line.rstrip()) for n, line in enumerate(iter_lines(path), start=1) if line.strip())
    lines = dict(islice(rest, _TELLING_LINES))
    start = "\n".join(lines.values())
    if file_format is None:
        is_json = Path(path).suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(start)
        file_format = "jsonl" if is_json else "text"
    if file_format == "jsonl" and (start.lstrip()[:1] == "[" or start[:2] == "{\n"):
        lines.update(rest)
        if jobs := _from_one_document("\n".join(lines.values())):
            return iter(jobs)
    return (_from_line(number, line, file_format) for number, line in chain(lines.items(), rest))


def json_line(record: dict[str, Any], *, as_ascii: bool = False) -> str:
    return well_formed(json.dumps(record, ensure_ascii=as_ascii)).translate(_LINE_BREAKS) + "\n"


def digest_of(record: object) -> str:
    """The same for a record and for its copy in a result, whatever the order of their keys."""
    text = well_formed(json.dumps(record, ensure_ascii=False, sort_keys=True))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _from_one_document(text: str) -> list[Job]:
    """An indented object, or an array, whose items are numbered in place of lines."""
    try:
        document = parse_json(text)
    except ValueError:
        return []
    items = document if isinstance(document, list) else [document]
    jobs = [_from_json(number, item) for number, item in enumerate(items, start=1)]
    return jobs if is_decoded(text) else []


def _from_line(number: int, line: str, file_format: str) -> Job:
    if not is_decoded(line):
        return Job(number, error="not UTF-8 text; save the file as UTF-8")
    if file_format == "text":
        return Job(number, {"prompt": line})
    try:
        return _from_json(number, parse_json(line.removesuffix(",")))
    except ValueError as error:
        return Job(number, error=f"not valid JSON: {error}")


def _from_json(number: int, value: object) -> Job:
    if isinstance(value, str):
        return Job(number, {"prompt": value})
    if not isinstance(value, dict):
        return Job(number, error="must be a JSON object or a string")
    job = Job(number, value)
    if sum(key in job.fields for key in PROMPT_KEYS) != 1 and not job.is_batch_line:
        return Job(number, value, f"needs exactly one of {', '.join(PROMPT_KEYS)}")
    return job


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_repeatable, parse_float=_repeatable)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} (column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _repeatable(written: str) -> float | str | None:
    """A number as the results can repeat it in JSON. pandas writes a missing value as NaN."""
    if math.isfinite(number := float(written)):
        return number
    return None if math.isnan(number) else written
