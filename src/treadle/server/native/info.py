"""The routes that describe the model and the server."""

from fastapi import APIRouter, Request, Response

from treadle.server import http
from treadle.text import operations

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
    load = await operations.get_load(http.get_manager(request))
    entries = [
        {
            "dp_rank": dp_rank,
            "num_reqs": replica.running_requests + replica.queued_requests,
            "num_waiting_reqs": replica.queued_requests,
            "num_tokens": replica.used_tokens + replica.queued_tokens,
        }
        for dp_rank, replica in enumerate(load.replicas or [load])
    ]
    return http.json_response(entries)
