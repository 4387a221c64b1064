"""The routes that describe the model and the server."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta

from treadle.frontend import operations
from treadle.frontend.fields import Body, parse
from treadle.server import http
from treadle.server.service import Service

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
    service: Service = request.app.state.service
    manager, values = service.tokenizer_manager, await service.peers.live_values()
    return http.json_response(
        await operations.server_info(manager, service.scheduler_infos, values)
    )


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


class LoadsQuery(Body):
    dp_rank: Annotated[str, Meta(pattern="[0-9]{0,9}", description="the number of a replica")] = ""
    include: str = "core"
    format: Annotated[Literal["json"], Meta(description="json")] = "json"


@router.get("/v1/loads")
async def loads(request: Request) -> Response:
    """The newer form of `/get_load`. `dp_rank` in the query picks one replica."""
    ignored: list[str] = []
    query = parse(LoadsQuery, request.query_params, ignored=ignored)
    if query.include.lower() != "core":
        ignored.append("include")  # only the core figures exist
    http.note_ignored_fields(ignored)
    dp_rank = int(query.dp_rank) if query.dp_rank else None
    return http.json_response(await operations.load_report(http.get_manager(request), dp_rank))
