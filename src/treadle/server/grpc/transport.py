"""The gRPC server of one tokenizer worker, and its warm-up."""

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as stubs

from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError, EngineError
from treadle.limits import MAX_BODY_BYTES
from treadle.server.grpc.guard import Guard
from treadle.server.grpc.servicer import SERVICE_NAME, HealthServicer, SchedulerServicer
from treadle.server.port import authority, reachable_host
from treadle.server.service import Service
from treadle.server.warmup_token import warmup_headers

_FLUSH_SECONDS = 0.5


class GrpcTransport:
    def __init__(self, service: Service) -> None:
        args = service.server_args
        self._address = authority(args.host, args.port)
        self._server = grpc.aio.server(
            interceptors=[Guard(service)],
            options=[
                ("grpc.so_reuseport", int(args.tokenizer_worker_num > 1)),
                ("grpc.max_receive_message_length", MAX_BODY_BYTES),
                # Gateways ping their idle connections, which gRPC by default punishes.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ],
        )
        stubs.add_SglangSchedulerServicer_to_server(SchedulerServicer(service), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(HealthServicer(service), self._server)
        names = SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, self._server)

    async def start(self) -> None:
        try:
            self._server.add_insecure_port(self._address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {self._address} for gRPC") from None
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(_FLUSH_SECONDS)


def warm_up(server_args: ServerArgs, generates: bool) -> None:
    """Generate a few tokens, or embed one, through the server's own port."""
    address = authority(reachable_host(server_args.host), server_args.port)
    prompt = {"request_id": "warm-up", "tokenized": pb.TokenizedInput(input_ids=[0])}
    request = pb.GenerateRequest(**prompt, sampling_params=pb.SamplingParams(max_new_tokens=4))
    metadata = list(warmup_headers(server_args).items())
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        stub = stubs.SglangSchedulerStub(channel)
        try:
            if generates:
                list(stub.Generate(request, metadata=metadata))
            else:
                stub.Embed(pb.EmbedRequest(**prompt), metadata=metadata)
        except grpc.RpcError as error:
            raise EngineError(f"{error.code().name}: {error.details()}") from None
