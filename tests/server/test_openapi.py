"""The OpenAPI document says what the routes read, accept and refuse."""

import json
import re
from pathlib import Path

import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from tests.servers import serve
from treadle.frontend.validation import SAMPLING_KEYS

HELLO = [{"role": "user", "content": "a"}]
# What each trial starts from. Every name in a trial is "a".
BASES = {
    "/generate": {"sampling_params": {"max_new_tokens": 1}, "return_logprob": True},
    "/v1/score": {},
    "/tokenize": {},
    "/detokenize": {},
    "/abort_request": {"rid": "a", "abort_all": True},
    "/pause_generation": {},
    "/update_weights_from_disk": {"model_path": "a"},
    "/v1/completions": {"max_tokens": 1},
    "/v1/chat/completions": {
        "max_tokens": 1,
        "logprobs": True,
        "tools": [{"function": {"name": "a"}}],
    },
    "/v1/responses": {"max_output_tokens": 1, "tools": [{"name": "a"}]},
    "/v1/messages": {"max_tokens": 1, "tools": [{"name": "a"}]},
}
# Refusals that hang on another field or on the machine, which the schemas leave out.
BEYOND_SCHEMAS = re.compile(
    "needs one of|needs the last message|has no message|no tool to call|tools named"
    r"|needs \w+ to be true|not in tools|is empty|is too long|paused_requests|rid has 1026"
)


@pytest.fixture(scope="module")
def server(tiny_model):
    program = [Path(__file__).with_name("recording.py")]
    flags = ("--threads", 1, "--context-length", 256)
    with serve(tiny_model, *flags, program=program, env={"HF_HUB_OFFLINE": "1"}) as server:
        server.document = server.get("/openapi.json").json()
        yield server


def body_schema(server, path):
    content = server.document["paths"][path]["post"]["requestBody"]["content"]
    return content["application/json"]["schema"]


def trials(schema):
    """A plain value that fits, then others that each differ in one place, within bounds or not."""
    kind = schema.get("type")
    if "examples" in schema or "enum" in schema:
        yield from schema.get("examples") or schema["enum"]
    elif "properties" in schema:
        plain = {key: next(trials(schema["properties"][key])) for key in schema.get("required", ())}
        yield plain
        for key, field in schema["properties"].items():
            yield from (plain | {key: value} for value in (*trials(field), 0.5))
    elif "anyOf" in schema:
        for option in schema["anyOf"]:
            yield from trials(option)
    elif kind == "array":
        yield from ([item] for item in trials(schema["items"]))
        if schema.get("maxItems", 9999) < 9999:
            yield from ([next(trials(schema["items"]))] * (schema["maxItems"] + i) for i in (0, 1))
    elif kind == "string":
        yield "a"
        if schema.get("maxLength", 9999) < 9999:
            yield from ("a" * (schema["maxLength"] + i) for i in (0, 1))
    elif kind in ("integer", "number"):
        low, high = schema.get("minimum", 1), schema.get("maximum")
        yield from (low, low - 1) if high is None else (low, low - 1, high, high + 1)
    else:
        yield {"boolean": True, "object": {}}.get(kind)


def field_paths(schema, path=""):
    for key, field in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from field_paths(field, f"{path}.{key}")
    for part in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from field_paths(part, path)


def test_the_document_is_valid_and_each_route_with_a_body_has_a_schema(server):
    OpenAPI.model_validate(server.document)
    schemas = [body_schema(server, path) for path in BASES]
    for path, operations in server.document["paths"].items():
        if "post" in operations and "requestBody" in operations["post"]:
            Draft202012Validator.check_schema(body_schema(server, path))
            assert body_schema(server, path) in schemas, f"{path} needs an entry in BASES"
        elif "post" in operations:
            assert server.client.post(path, content="not JSON").status_code == 200, path
    params = body_schema(server, "/generate")["anyOf"][0]["properties"]["sampling_params"]
    assert set(field_paths(params)) == {f".{key}" for key in SAMPLING_KEYS}


@pytest.mark.parametrize("path", BASES)
def test_a_route_reads_and_accepts_just_what_its_schema_says(server, path):
    schema, read, disputed = body_schema(server, path), set(), []
    errors = server.document["paths"][path]["post"]["responses"]["default"]["content"]
    is_described_error = Draft202012Validator(errors["application/json"]["schema"]).is_valid
    fits = Draft202012Validator(schema).is_valid
    for body in (BASES[path] | trial for trial in trials(schema)):
        params = body.get("sampling_params")
        if params and params != BASES[path]["sampling_params"]:
            if body.get("text") != "a" and params != [{}]:
                continue  # they are the same for each form of prompt
            if isinstance(params, dict):
                body["sampling_params"] = {"max_new_tokens": 1} | params
        reply = server.post(path, body)
        read.update(json.loads(reply.headers["read"]))
        assert reply.status_code == 200 or is_described_error(reply.json())
        if reply.status_code != (200 if fits(body) else 400) and not (
            reply.status_code == 400 and BEYOND_SCHEMAS.search(reply.text)
        ):
            disputed.append(f"{body!r:.300} got {reply.status_code} {reply.text[:150]}")
    server.post("/continue_generation")
    assert not disputed, "\n".join(disputed)

    described = {name for name in field_paths(schema) if not name.startswith(".sampling_params.")}
    assert described <= read
    parents = {name.rpartition(".")[0] for name in described}
    others = {name for name in read - described if name.rpartition(".")[0] in parents}
    for name in others - {".messages.audio", ".messages.function_call"}:
        body = BASES[path] | next(trials(schema)) | {name[1:]: "a"}
        refusal = re.search("is not supported|text only", server.post(path, body).text)
        assert refusal, f"{name} is read, but neither described nor refused"
