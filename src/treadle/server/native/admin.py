"""The routes that change the server. Each replies once its change holds for every worker."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from treadle.frontend import operations
from treadle.messages import Continue, FlushCache
from treadle.server import http

router = APIRouter()


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache(request: Request) -> Response:
    """Empty the prefix cache. It is refused while requests run."""
    reply = await http.get_manager(request).control(FlushCache())
    if not reply.success:
        return PlainTextResponse(f"{reply.message}\n", 400)
    return PlainTextResponse("Cache flushed.\n")


@router.post("/abort_request")
@http.with_body
async def abort_request(request: Request, body: operations.AbortRequest) -> Response:
    """End the requests with exactly this `rid`, or all of them."""
    await operations.abort(http.get_manager(request), body)
    return Response()


@router.post("/pause_generation")
@http.with_body
async def pause_generation(request: Request, body: operations.PauseRequest) -> Response:
    """Stop taking steps. New requests wait in the queue."""
    await operations.pause(http.get_manager(request), body)
    return http.json_response({"message": "generation is paused", "status": "ok"})


@router.post("/continue_generation")
async def continue_generation(request: Request) -> Response:
    """End a pause."""
    await http.get_manager(request).control(Continue())
    return http.json_response({"message": "generation continues", "status": "ok"})


@router.post("/update_weights_from_disk")
@http.with_body
async def update_weights_from_disk(
    request: Request, body: operations.UpdateWeightsRequest
) -> Response:
    """Swap in a checkpoint of the same shape. If that fails, the old weights serve on."""
    manager = http.get_manager(request)
    success, message, paused = await operations.update_weights_from_disk(manager, body)
    content = {"success": success, "message": message, "num_paused_requests": paused}
    return http.json_response(content, 200 if success else 400)
