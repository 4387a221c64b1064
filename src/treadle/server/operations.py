"""The routes that load balancers and Prometheus call."""

import asyncio

from fastapi import APIRouter, Request, Response

from treadle.errors import RequestError, UnavailableError
from treadle.frontend.operations import get_load
from treadle.launch.front_end import stuck_message
from treadle.messages import Load
from treadle.server.service import Service

_SECONDS_FOR_GAUGES = 5  # half of Prometheus's default time limit

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """200 while steps finish, however long the queue is. Else 503 with the reason."""
    service: Service = request.app.state.service
    if problem := await service.health_problem():
        raise UnavailableError(problem)
    return Response()


@router.get("/health_generate")
async def health_generate(request: Request) -> Response:
    """Like `/health`, but it waits for a probe to pass through the scheduler and back."""
    service: Service = request.app.state.service
    await health(request)
    if not await _probe(service, service.health_timeout):
        raise UnavailableError(stuck_message(service.health_timeout))
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service: Service = request.app.state.service
    if not service.metrics:
        raise RequestError("start the server with --enable-metrics to get metrics", status=404)
    values = await service.peers.live_values()
    timeout = min(service.health_timeout, _SECONDS_FOR_GAUGES)
    load = await _probe(service, timeout, with_live_values=True)
    return Response(service.metrics.render(load, values), media_type="text/plain; version=0.0.4")


async def _probe(service: Service, timeout: float, with_live_values: bool = False) -> Load | None:
    try:
        async with asyncio.timeout(timeout):
            return await get_load(service.tokenizer_manager, with_live_values)
    except (TimeoutError, UnavailableError):
        return None
