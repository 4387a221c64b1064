"""The routes that run the model."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response

from treadle.frontend import scoring
from treadle.frontend.results import GenerateCall, GenerateRequest, Result
from treadle.server import http, streams

router = APIRouter()


@router.post("/generate")
@router.put("/generate")
@http.with_body
async def generate(request: Request, body: GenerateRequest) -> Response:
    """Continue a prompt or a batch of them. No chat template is applied."""
    manager = http.get_manager(request)
    read = partial(GenerateCall, body, trace_headers=http.trace_headers(request), pack=http.pack)
    call = await http.compute(read, is_heavy=http.has_large_body(request))
    if not call.stream:
        return http.json_response(await streams.while_connected(request, call.run(manager)))
    generation = await streams.while_connected(request, call.submit(manager))
    return streams.EventStream(generation, _events(call.results(manager, generation)))


async def _events(results: AsyncGenerator[Result, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(results):
        async for result in results:
            yield streams.sse(result)
    yield streams.SSE_DONE


@router.post("/v1/score")
@http.with_body
async def score(request: Request, body: scoring.ScoreRequest) -> Response:
    """For each item, the probability that each label token follows the query and the item."""
    manager = http.get_manager(request)
    work = scoring.score(manager, body, http.trace_headers(request))
    result = await streams.while_connected(request, work)
    return http.json_response(
        {
            "object": "scoring",
            "model": manager.server_args.model_name,
            "scores": result.scores,
            "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        }
    )
