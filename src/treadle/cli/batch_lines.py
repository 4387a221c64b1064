"""The input and output lines of OpenAI's Batch API."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from treadle.cli.prompt_files import Job, digest_of
from treadle.errors import RequestError
from treadle.frontend.fields import must_be, read, shown

CHAT = "/v1/chat/completions"
ID_PREFIX = "batch_req_"
_Url = Literal["/v1/chat/completions", "/v1/completions"]


def with_checked_ids(jobs: Iterable[Job]) -> Iterator[Job]:
    """Only `custom_id` ties a result to its request, so each batch line needs its own."""
    first_lines: dict[str | int, int] = {}
    for job in jobs:
        custom_id, error = job.fields.get("custom_id"), job.error
        if job.is_batch_line:
            if not isinstance(custom_id, str | int):
                error = must_be("custom_id", "a string", custom_id).message
            elif (first := first_lines.setdefault(custom_id, job.line)) != job.line:
                error = f"custom_id {shown(custom_id)} is that of line {first} too"
        yield replace(job, error=error)


def read_request(job: Job) -> tuple[str, dict[str, Any]]:
    """The URL and the body. A result is always whole."""
    fields = job.fields
    if str(fields.get("method", "POST")).strip().upper() != "POST":
        raise must_be("method", "POST", fields["method"])
    url = read(_Url, read(str, fields.get("url"), "url").strip().rstrip("/"), "url")
    return url, read(dict, fields.get("body"), "body") | {"stream": None}


def output_line(job: Job, result: dict[str, Any] | RequestError) -> dict[str, Any]:
    """Its id is a digest of the request, by which `--resume` sees that the request has changed."""
    digest, status, error = digest_of(job.record), 200, None
    if isinstance(result, RequestError):
        from treadle.server.http import error_body  # which imports the web framework

        status, result = result.status, error_body(result)
        details = result["error"]
        message = f"line {job.line}: {details['message']}"
        error = {"code": details["code"] or details["type"], "message": message}
    response = {"status_code": status, "request_id": f"req_{digest}", "body": result}
    return {
        "id": ID_PREFIX + digest,
        "custom_id": job.fields.get("custom_id"),
        "response": None if job.error else response,
        "error": error,
    }
