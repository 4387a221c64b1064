"""The soak's gRPC users. They send the prompts and settings of the `/generate` cases, as ids."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import ClassVar

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from benchmarks.soak.client import Client, Essence
from benchmarks.soak.traffic import Case, Json, check_endings, make_cases
from tests.servers import PATIENCE, Server, wait_until
from treadle.checkpoint.model_files import fetch_metadata
from treadle.text.tokenizer import Tokenizer

# Without the first, all channels would share a connection, and so a worker. The last two make a
# slow reader felt after a few kilobytes.
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4096),
]
_INVALID: tuple[Json, ...] = (
    {},
    {"tokenized": {"input_ids": [1, 2**31]}},
    {"tokenized": {"input_ids": [1] * 20_000}, "stream": True},
    {"tokenized": {"input_ids": [1]}, "sampling_params": {"temperature": float("nan")}},
    {"tokenized": {"input_ids": [1]}, "sampling_params": {"n": 10**6}},
    {"tokenized": {"input_ids": [1]}, "sampling_params": {"regex": "("}},
    {"tokenized": {"input_ids": [1]}, "lora_id": "a"},
)


class GrpcClient(Client):
    MANNERS: ClassVar = {"plain": 25, "stream": 35, "slow": 10, "drop": 12, "hang_up": 6, "bad": 12}
    FAILURES = (grpc.RpcError,)
    SERVER_FLAGS = ("--grpc-mode",)

    @classmethod
    def run_alone(cls, server: Server, count: int, seed: int) -> list[tuple[Case, Essence]]:
        alone = []
        with _connect(server) as stub:
            model = stub.GetModelInfo(pb.GetModelInfoRequest()).model_path
            tokenizer = Tokenizer(fetch_metadata(model))

            def make(prompt: str, tokens: int, settings: Json, variant: int) -> Case:
                return _case(tokenizer.encode(prompt), tokens, settings, variant)

            for case in make_cases(count, seed, [make]):
                wait_until(lambda: stub.FlushCache(common_pb2.FlushCacheRequest()).success)
                responses = stub.Generate(pb.GenerateRequest(**case.body), timeout=PATIENCE)
                alone.append((case, essence(case, responses, is_stream=False)))
        return alone

    def connect(self):
        return _connect(self._server)

    def plain(self, stub: SglangSchedulerStub) -> None:
        self._check(list(self._call(stub, stream=False)), is_stream=False)

    def stream(self, stub: SglangSchedulerStub) -> None:
        self._check(list(self._call(stub, stream=True)), is_stream=True)

    def slow(self, stub: SglangSchedulerStub) -> None:
        call, start = self._call(stub, stream=True), []
        for response in islice(call, 8):
            time.sleep(self._rng.uniform(0, 0.2))
            start.append(response)
        self._check([*start, *call], is_stream=True)

    def drop(self, stub: SglangSchedulerStub) -> None:
        call = self._call(stub, stream=True)
        list(islice(call, self._rng.choice((1, 2, 20))))
        self.counts["replies admitted"] += self._case.replies
        call.cancel()

    def hang_up(self, stub: SglangSchedulerStub) -> None:
        """Cancel before the first response, with no sign of whether the request was admitted."""
        call = self._call(stub, stream=False)
        self.counts["replies perhaps admitted"] += self._case.replies
        time.sleep(self._rng.uniform(0, 0.03))
        call.cancel()

    def bad(self, stub: SglangSchedulerStub) -> None:
        fields = self._rng.choice(_INVALID)
        error = stub.Generate(pb.GenerateRequest(**fields), timeout=PATIENCE)
        if error.code() != grpc.StatusCode.INVALID_ARGUMENT or not error.details():
            raise ValueError(f"{error.code()} for {fields!r:.80}")

    def _call(self, stub: SglangSchedulerStub, stream: bool):
        request = pb.GenerateRequest(**self._case.body, request_id=self._new_name(), stream=stream)
        return stub.Generate(request, timeout=PATIENCE)

    def _check(self, responses: list[pb.GenerateResponse], is_stream: bool) -> None:
        self.counts["replies admitted"] += self._case.replies
        self._compare(essence(self._case, responses, is_stream))


def essence(case: Case, responses: Iterable[pb.GenerateResponse], is_stream: bool) -> Essence:
    """Each reply's tokens, logprobs and ending. Its chunks must add up to its `complete`."""
    replies: Essence = {}
    streamed = defaultdict(list)
    for response in responses:
        part = getattr(response, response.WhichOneof("response"))
        if part.index in replies:
            raise ValueError(f"reply {part.index} goes on after its end")
        if response.HasField("chunk"):
            streamed[part.index] += part.token_ids
            continue
        if is_stream and streamed[part.index] != list(part.output_ids):
            raise ValueError(f"the chunks of reply {part.index} differ from its whole")
        replies[part.index] = {
            "ids": list(part.output_ids),
            "logprobs": list(part.output_logprobs.token_logprobs),
            "prompt": [entry.value for entry in part.input_logprobs.token_logprobs],
            "end": part.finish_reason,
        }
    check_endings(case, replies)
    return replies


@contextmanager
def _connect(server: Server) -> Iterator[SglangSchedulerStub]:
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", _OPTIONS) as channel:
        yield SglangSchedulerStub(channel)


def _case(ids: list[int], tokens: int, settings: Json, variant: int) -> Case:
    params = {key.replace("ebnf", "ebnf_grammar"): value for key, value in settings.items()}
    del params["seed"], params["temperature"]  # the protocol has no seed, so all are greedy
    if "json_schema" in params:
        params["json_schema"] = json.dumps(params["json_schema"])
    body = {
        "tokenized": {"input_ids": ids},
        "sampling_params": params | {"max_new_tokens": tokens, "n": 1 + variant % 3},
        "return_logprob": True,
        "logprob_start_len": 0 if variant % 7 == 1 else -1,
        "top_logprobs_num": 5,
    }
    return Case("Generate", body, 1 + variant % 3)
