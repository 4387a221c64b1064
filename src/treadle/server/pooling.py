"""The routes that embed, rerank and classify, in other servers' shapes."""

import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response

from treadle.frontend.embedding import EncodeRequest, VectorRequest, encode_results, vector_of
from treadle.frontend.openai_reply import new_id
from treadle.frontend.pooled import Pooled, pool, sigmoid
from treadle.frontend.reranking import RerankRequest
from treadle.frontend.scoring import softmax
from treadle.frontend.shapes import refused_unless
from treadle.frontend.text_batch import TextBatch
from treadle.frontend.text_requests import Texts
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.server import http, streams

router = APIRouter()


class EmbeddingsRequest(VectorRequest):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Annotated[Any, refused_unless("float32")] = None
    endianness: Annotated[Any, refused_unless("native", "little")] = None


class EmbedRequest(VectorRequest):
    inputs: Texts
    normalize: bool = True


class ClassifyRequest(EncodeRequest):
    """With `input` it is vLLM's, and with `text` or `input_ids` SGLang's."""

    input: Texts = None  # type: ignore[assignment]
    use_activation: bool | None = None


@router.post("/v1/embeddings")
@http.with_body
async def create_embeddings(request: Request, body: EmbeddingsRequest) -> Response:
    """A vector for each text."""
    manager = http.get_manager(request)
    manager.tasks.require("embed")

    def reply(pooled: Pooled) -> object:
        vectors = (vector_of(row, body.encoding_format == "base64") for row in pooled.rows)
        data = [
            http.pack({"object": "embedding", "index": index, "embedding": vector})
            for index, vector in enumerate(vectors)
        ]
        model = http.model_name(request)
        return {"object": "list", "model": model, "data": data, "usage": pooled.usage}

    batch = await body.read_texts(manager, body.input, "input")
    return await _respond(request, batch, body.embed, reply)


@router.post("/embed")
@http.with_body
async def embed(request: Request, body: EmbedRequest) -> Response:
    """A list of bare vectors."""
    manager = http.get_manager(request)
    manager.tasks.require("embed")
    batch = await body.read_texts(manager, body.inputs, "inputs")
    return await _respond(
        request, batch, body.embed, lambda pooled: [http.pack(it.tolist()) for it in pooled.rows]
    )


@router.post("/encode")
@router.put("/encode")
@http.with_body
async def encode(request: Request, body: EncodeRequest) -> Response:
    """Each text's vector, or a classifier's logits."""
    return await _encode(request, body)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
@http.with_body
async def rerank(request: Request, body: RerankRequest) -> Response:
    """The documents with their scores for the query, best first."""
    manager = http.get_manager(request)
    batch = await http.compute(lambda: body.read(manager), is_heavy=http.has_large_body(request))
    return await _respond(request, batch, pool, lambda it: body.reply(manager, batch, it))


@router.post("/classify")
@router.post("/v1/classify")
@http.with_body
async def classify(request: Request, body: ClassifyRequest) -> Response:
    """Each text's likeliest label, and the probabilities of all."""
    manager = http.get_manager(request)
    manager.tasks.require("classify")
    if sum(it is not None for it in (body.input, body.text, body.input_ids)) != 1:
        raise body.field_error("input", "or text or input_ids is needed, but only one")
    if body.input is None:
        if body.use_activation:
            raise body.field_error("use_activation", "needs input: with text, the reply has logits")
        return await _encode(request, body)
    pooling = manager.model_config.pooling
    assert pooling

    def entry(index: int, logits: list[float]) -> object:
        probs = softmax(logits) if pooling.activation == "softmax" else list(map(sigmoid, logits))
        return {
            "index": index,
            "label": pooling.labels[logits.index(max(logits))],
            "probs": logits if body.use_activation is False else probs,
            "num_classes": len(logits),
        }

    def reply(pooled: Pooled) -> object:
        return {
            "id": new_id("classify-"),
            "object": "list",
            "created": int(time.time()),
            "model": http.model_name(request),
            "data": [
                http.pack(entry(index, row.tolist())) for index, row in enumerate(pooled.rows)
            ],
            "usage": pooled.usage,
        }

    batch = await body.read_texts(manager, body.input, "input")
    return await _respond(request, batch, body.embed, reply)


async def _encode(request: Request, body: EncodeRequest) -> Response:
    batch = await body.read(http.get_manager(request))
    return await _respond(
        request, batch, body.embed, lambda it: encode_results(batch, it, http.pack)
    )


async def _respond(
    request: Request,
    batch: TextBatch,
    run: Callable[[TokenizerManager, TextBatch], Awaitable[Pooled]],
    reply: Callable[[Pooled], object],
) -> Response:
    """A `reply` packs its rows one by one, since encoding them all at once holds the GIL."""
    batch.shared.trace_headers = http.trace_headers(request)
    pooled = await streams.while_connected(request, run(http.get_manager(request), batch))
    return await http.compute(lambda: http.json_response(reply(pooled)), is_heavy=pooled.is_large)
