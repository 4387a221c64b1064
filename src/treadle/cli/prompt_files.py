"""The prompts of `treadle generate`, from text or JSON Lines. A bad line spoils only itself."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.args.user_files import is_decoded, read_lines
from treadle.text.unicode import well_formed

PROMPT_KEYS = ("prompt", "text", "input_ids", "messages")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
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


def read_jobs(path: str, file_format: str | None = None) -> list[Job]:
    """One job for each line that is not blank. Without a format, the name or line 1 decides."""
    lines = {n: line.rstrip() for n, line in enumerate(read_lines(path), start=1) if line.strip()}
    if file_format is None:
        first = next(iter(lines.values()), "").lstrip()
        is_json = Path(path).suffix.lower() in _JSON_SUFFIXES or first.startswith('{"')
        file_format = "jsonl" if is_json else "text"
    if file_format == "jsonl" and (jobs := _from_one_document("\n".join(lines.values()))):
        return jobs
    return [_from_line(number, line, file_format) for number, line in lines.items()]


def json_line(record: dict[str, Any], *, as_ascii: bool = False) -> str:
    return well_formed(json.dumps(record, ensure_ascii=as_ascii)).translate(_LINE_BREAKS) + "\n"


def digest_of(record: object) -> str:
    """The same for a record and for its copy in a result, whatever the order of their keys."""
    text = well_formed(json.dumps(record, ensure_ascii=False, sort_keys=True))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _from_one_document(text: str) -> list[Job]:
    """An indented object, or an array, whose items are numbered in place of lines."""
    try:
        document = parse_json(text) if text.lstrip()[:1] == "[" or text[:2] == "{\n" else []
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
        # pandas writes a missing value as NaN, which the results could not repeat as JSON.
        return json.loads(text, parse_constant=_missing_if_nan, parse_float=_finite_or_text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} (column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite_or_text(written: str) -> float | str:
    return number if math.isfinite(number := float(written)) else written


def _missing_if_nan(name: str) -> None:
    if name != "NaN":
        raise ValueError(f"{name} is not a JSON number")
