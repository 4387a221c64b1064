"""The routes that describe the model and the server."""

import re

from fastapi import APIRouter, Request, Response

from treadle.frontend import operations
from treadle.frontend.fields import Fields
from treadle.server import http

router = APIRouter()


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(request: Request) -> Response:
    """The model that is being served."""
    return http.json_response(await operations.model_info(http.get_manager(request)))


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    """The resolved arguments and the scheduler's state."""
    manager, scheduler_infos = http.get_manager(request), request.app.state.scheduler_infos
    return http.json_response(await operations.server_info(manager, scheduler_infos))


@router.get("/get_load")
async def get_load(request: Request) -> Response:
    """One entry per replica, for load balancers."""
    report = await operations.load_report(http.get_manager(request))
    entries = [
        {
            "dp_rank": load["dp_rank"],
            "num_reqs": load["num_total_reqs"],
            "num_waiting_reqs": load["num_waiting_reqs"],
            "num_tokens": load["num_total_tokens"],
        }
        for load in report["loads"]
    ]
    return http.json_response(entries)


@router.get("/v1/loads")
async def loads(request: Request) -> Response:
    """The newer form of `/get_load`. `dp_rank` in the query picks one replica."""
    query = Fields(request.query_params)
    http.note_ignored_fields(request.query_params.keys() - {"dp_rank", "include", "format"})
    if query.string("include", "core").lower() != "core":
        http.note_ignored_fields(["include"])  # only the core figures exist
    if query.string("format", "json").lower() != "json":
        raise query.must_be("format", "json")
    if not re.fullmatch(r"[0-9]{0,9}", dp_rank := query.string("dp_rank", "")):
        raise query.must_be("dp_rank", "the number of a replica")
    manager = http.get_manager(request)
    return http.json_response(
        await operations.load_report(manager, int(dp_rank) if dp_rank else None)
    )
