"""The `Embed` call: a text's vector, or a classifier's logits."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from treadle.frontend.embedding import VectorRequest
from treadle.frontend.fields import field_error, parse
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.server.grpc.generate import refuse_unsupported


async def respond(
    manager: TokenizerManager, request: pb.EmbedRequest, trace_headers: dict[str, str]
) -> pb.EmbedResponse:
    if not manager.model_config.pooling:
        manager.tasks.require("embed", status=501)
    refuse_unsupported(request)
    ids, types = list(request.tokenized.input_ids), list(request.token_type_ids)
    body = parse(VectorRequest, {"rid": request.request_id}, names={"rid": "request_id"})
    batch = await body.read_texts(manager, ids, "tokenized.input_ids")
    batch.shared.trace_headers = trace_headers
    if any(types):
        batch.second_type_start = start = types.count(0)
        if not start or types != [0] * start + [1] * (len(ids) - start):
            raise field_error("token_type_ids", "must be zeros and then ones, one for each token")
        batch.truncates = False  # only its client knows how to cut a pair
    pooled = await body.embed(manager, batch)
    [row], [sequence] = pooled.rows, pooled.sequences
    return pb.EmbedResponse(
        embedding=row.tolist(), embedding_dim=len(row), prompt_tokens=sequence.prompt_tokens
    )
