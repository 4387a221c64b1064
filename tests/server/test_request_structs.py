"""A field is declared once, and parsing, errors and the OpenAPI document follow."""

import logging
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
from fastapi import FastAPI, Request
from msgspec import Meta
from starlette.testclient import TestClient

from treadle.errors import RequestError
from treadle.frontend.fields import Body, fields_of, parse
from treadle.frontend.openai_completion import CompletionRequest
from treadle.frontend.openai_request import ChatCompletionRequest
from treadle.frontend.sampling_params import SamplingParams, SharedSampling
from treadle.server import app as real_app
from treadle.server import http, openapi
from treadle.server.anthropic.request import MessagesRequest
from treadle.server.openai.responses_request import ResponsesRequest

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


class Mirostat(Body):
    tau: Annotated[float, Meta(gt=0, le=10)] = 5.0


class Extended(ChatCompletionRequest):
    mirostat: Mirostat | None = None


def test_a_new_field_shows_in_parsing_errors_and_the_schema(caplog):
    app = FastAPI()
    app.state.tokenizer_manager = SimpleNamespace(model_config=SimpleNamespace(vocab_size=9))

    @app.post("/new")
    @http.with_body
    async def route(request: Request, body: Extended):
        return http.json_response(body.mirostat.tau)

    client = TestClient(app)
    with caplog.at_level(logging.WARNING):
        assert client.post("/new", json=HELLO | {"mirostat": {"tau": 2, "eta": 1}}).text == "2.0"
    assert "'mirostat.eta'" in caplog.text
    assert client.post("/new", json=HELLO | {"mirostat": {"tau": None}}).text == "5.0"
    with pytest.raises(RequestError) as caught:
        client.post("/new", json=HELLO | {"mirostat": {"tau": 0}})
    assert caught.value.message == "mirostat.tau must be a number above 0 and at most 10, not 0"
    assert caught.value.param == "mirostat.tau"

    schemas = openapi.describe(app)["components"]["schemas"]
    assert schemas["Extended"]["properties"]["mirostat"]["anyOf"][0]["$ref"].endswith("/Mirostat")
    tau = schemas["Mirostat"]["properties"]["tau"]["anyOf"][0]
    assert tau == {"type": "number", "exclusiveMinimum": 0, "maximum": 10}


@pytest.mark.parametrize(
    "struct", [CompletionRequest, ChatCompletionRequest, ResponsesRequest, MessagesRequest]
)
def test_each_api_passes_on_every_shared_sampling_field(struct):
    params = {key: f"the {key}" for key in fields_of(SharedSampling).shapes}
    prompts = HELLO | {"input": "Hi"} | ({"prompt": "Hi"} if struct is CompletionRequest else {})
    assert parse(struct, prompts | params).to_input().sampling_params == params


def test_python_callers_may_pass_tuples_and_numpy_numbers():
    values = {"top_k": np.int64(3), "top_p": np.float32(0.5), "n": 2.0, "stop": ("a\ud83d",)}
    params = parse(SamplingParams, values)
    assert (params.top_k, params.top_p, params.n, params.stop) == (3, 0.5, 2, ["a\ufffd"])
    assert [type(it) for it in (params.top_k, params.top_p, params.n)] == [int, float, int]


def test_no_two_structs_share_a_name_which_is_their_key_in_the_schema():
    def family(struct):
        return {struct}.union(*map(family, struct.__subclasses__()))

    assert real_app.API_ROUTERS  # importing them declares every struct
    names = [struct.__name__ for struct in family(Body)]
    assert len(names) == len(set(names))
