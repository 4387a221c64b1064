"""The methods of SGLang's scheduler service, and of the standard health service."""

import asyncio
import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from treadle.checkpoint.model_files import METADATA_FILES, WEIGHT_INDEX
from treadle.errors import RequestError
from treadle.frontend import operations
from treadle.frontend.inputs import TRACE_HEADERS
from treadle.messages import Abort, FlushCache
from treadle.server.grpc import embed, generate
from treadle.server.service import Service
from treadle.version import treadle_version

SERVICE_NAME = "sglang.grpc.scheduler.SglangScheduler"
_POLL_SECONDS = 0.2
_CHUNK_BYTES = 2**20


class SchedulerServicer:
    """The client tokenizes and detokenizes. The method names are the protocol's."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._manager = service.tokenizer_manager
        self._started_at = datetime.now(UTC)

    def __getattr__(self, method: str) -> Callable[[Any, Any], Any]:
        """The rest of the service: LoRA, profiles, KV events, and later additions."""

        def refuse(request: Any, context: Any) -> Any:
            raise RequestError(f"{method} is not supported", status=501)

        return refuse

    async def Generate(
        self, request: pb.GenerateRequest, context: Any
    ) -> AsyncIterator[pb.GenerateResponse]:
        reasoning = request.require_reasoning and generate.end_of_reasoning(self._manager.tokenizer)
        end, end_id = reasoning or (None, None)
        generation = await self._manager.submit([generate.to_input(request, end, _traces(context))])
        responses = generate.responses(request, generation, end_id)
        async with generation, aclosing(responses):
            async for response in responses:
                yield response

    async def Embed(self, request: pb.EmbedRequest, context: Any) -> pb.EmbedResponse:
        return await embed.respond(self._manager, request, _traces(context))

    async def HealthCheck(self, request: Any, context: Any) -> pb.HealthCheckResponse:
        problem = await self._service.health_problem()
        return pb.HealthCheckResponse(healthy=problem is None, message=problem or "healthy")

    async def Abort(self, request: pb.AbortRequest, context: Any) -> pb.AbortResponse:
        if not request.request_id:
            raise RequestError("request_id is needed")
        reply = await self._manager.control(Abort(rid=request.request_id))
        return pb.AbortResponse(success=reply.success, message=reply.message)

    async def FlushCache(
        self, request: common_pb2.FlushCacheRequest, context: Any
    ) -> common_pb2.FlushCacheResponse:
        deadline = time.monotonic() + request.timeout_s
        reply = await self._manager.control(FlushCache())
        while not reply.success and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            reply = await self._manager.control(FlushCache())
        return common_pb2.FlushCacheResponse(success=reply.success, message=reply.message)

    async def GetModelInfo(self, request: Any, context: Any) -> pb.GetModelInfoResponse:
        manager = self._manager
        info, tokenizer = await operations.model_info(manager), manager.tokenizer
        named_ids = {
            f"{name}_id": tokenizer.added_tokens.get(tokenizer.special_tokens.get(name, ""))
            for name in ("bos_token", "pad_token")
        }
        shared = info.keys() & pb.GetModelInfoResponse.DESCRIPTOR.fields_by_name.keys()
        defaults, preferred = manager.sampling_defaults, info["preferred_sampling_params"]
        info["preferred_sampling_params"] = json.dumps(preferred) if preferred else ""
        return pb.GetModelInfoResponse(
            **{key: info[key] for key in shared} | named_ids,
            max_context_length=manager.context_length,
            max_req_input_len=manager.context_length - info["is_generation"],
            vocab_size=manager.model_config.vocab_size,
            eos_token_ids=manager.eos_token_ids,
            default_sampling_params_json=json.dumps(defaults) if defaults else "",
        )

    async def GetServerInfo(self, request: Any, context: Any) -> pb.GetServerInfoResponse:
        load = await operations.get_load(self._manager)
        args = self._service.server_args
        return pb.GetServerInfoResponse(
            server_args=args.info() | {"tokenizer_path": args.model_path},
            scheduler_info=self._service.scheduler_infos[0],
            active_requests=load.running_requests + load.queued_requests,
            is_paused=load.paused,
            uptime_seconds=(datetime.now(UTC) - self._started_at).total_seconds(),
            sglang_version=treadle_version(),
            server_type="grpc",
            start_time=self._started_at,
            max_total_num_tokens=load.max_total_tokens,
        )

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Any) -> Any:
        dp_rank = request.dp_rank if request.HasField("dp_rank") else None
        report = await operations.load_report(self._manager, dp_rank)
        return ParseDict(report, pb.GetLoadsResponse(), ignore_unknown_fields=True)

    async def GetTokenizer(
        self, request: Any, context: Any
    ) -> AsyncIterator[common_pb2.GetTokenizerChunk]:
        archive = await asyncio.to_thread(_zip_tokenizer, self._manager.tokenizer.folder)
        for start in range(0, len(archive), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest)


def _traces(context: Any) -> dict[str, str]:
    return {k: v for k, v in context.invocation_metadata() if k in TRACE_HEADERS}


def _zip_tokenizer(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in METADATA_FILES:
            if name != WEIGHT_INDEX and (folder / name).is_file():
                # With no file dates in it, equal files give an equal digest on every server.
                entry = zipfile.ZipInfo(name)
                archive.writestr(entry, (folder / name).read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


class HealthServicer:
    """`grpc.health.v1.Health`, which asks the engine each time instead of keeping a copy."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, request: Any, context: Any) -> Any:
        status = await self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            raise RequestError("there is no such service", status=404)
        return health_pb2.HealthCheckResponse(status=status)

    async def List(self, request: Any, context: Any) -> Any:
        reply = health_pb2.HealthCheckResponse(status=await self._status(""))
        return health_pb2.HealthListResponse(statuses={"": reply, SERVICE_NAME: reply})

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        told = None
        while True:
            if (status := await self._status(request.service)) != told:
                told = status
                yield health_pb2.HealthCheckResponse(status=status)
            await asyncio.sleep(_POLL_SECONDS)

    async def _status(self, name: str) -> str:
        if name not in ("", SERVICE_NAME):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if await self._service.health_problem() else "SERVING"
