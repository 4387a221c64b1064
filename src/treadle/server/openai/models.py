"""`/v1/models`: the one model that is served."""

import time

from fastapi import Request, Response

from treadle.errors import RequestError
from treadle.frontend.fields import shown
from treadle.frontend.openai_reply import Json
from treadle.server import http

_STARTED_AT = int(time.time())


async def list_models(request: Request) -> Response:
    return http.json_response({"object": "list", "data": [_card(request)]})


async def retrieve_model(request: Request, model: str) -> Response:
    if model != http.model_name(request):
        message = f"there is no model {shown(model)}; this server has {http.model_name(request)!r}"
        raise RequestError(message, param="model", status=404, code="model_not_found")
    return http.json_response(_card(request))


def _card(request: Request) -> Json:
    return {
        "id": http.model_name(request),
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "treadle",
        "max_model_len": http.get_manager(request).context_length,
    }
