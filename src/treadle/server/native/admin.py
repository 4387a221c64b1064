"""The routes that change the server. Each replies once its change holds for every worker."""

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from treadle.errors import RequestError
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


@router.post("/load_lora_adapter")
@http.with_body
async def load_lora_adapter(request: Request, body: operations.LoadAdapterRequest) -> Response:
    """Load a LoRA adapter under a name, and reply as SGLang does."""
    return await _as_sglang(request, body)


@router.post("/unload_lora_adapter")
@http.with_body
async def unload_lora_adapter(request: Request, body: operations.UnloadAdapterRequest) -> Response:
    """Unload an adapter, and reply as SGLang does. Its open requests go on."""
    return await _as_sglang(request, body)


@router.post("/v1/load_lora_adapter")
@http.with_body
async def load_for_vllm(request: Request, body: operations.LoadAdapterRequest) -> Response:
    """Load a LoRA adapter under a name, and reply as vLLM does."""
    return await _as_vllm(request, body, "added", 400)


@router.post("/v1/unload_lora_adapter")
@http.with_body
async def unload_for_vllm(request: Request, body: operations.UnloadAdapterRequest) -> Response:
    """Unload an adapter, and reply as vLLM does. Its open requests go on."""
    return await _as_vllm(request, body, "removed", 404)


async def _as_sglang(request: Request, body: operations.UnloadAdapterRequest) -> Response:
    change = await operations.change_adapters(http.get_manager(request), body)
    return http.json_response(msgspec.to_builtins(change), 200 if change.success else 400)


async def _as_vllm(
    request: Request, body: operations.UnloadAdapterRequest, done: str, failure_status: int
) -> Response:
    change = await operations.change_adapters(http.get_manager(request), body)
    if not change.success:
        raise RequestError(change.error_message, status=failure_status)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} was {done}.\n")
