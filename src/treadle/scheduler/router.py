"""The process that makes several replicas look like one scheduler.

Requests and controls pass through it. Output does not: each replica sends that to the detokenizer.
"""

import itertools
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.errors import RequestError
from treadle.ipc import Receiver, Sender
from treadle.messages import (
    Cancel,
    ControlCall,
    ControlReply,
    FlushCache,
    Load,
    Message,
    ReplicaState,
    Submit,
    TokenizedRequest,
    ToRouter,
    UpdateVote,
    UpdateWeights,
)
from treadle.scheduler.limits import check_queue_room
from treadle.scheduler.outbox import Outbox, failure_of
from treadle.scheduler.routing import Routing

_SUMMED = (
    *("running_requests", "queued_requests", "queued_tokens", "used_tokens", "max_total_tokens"),
    *(
        "generation_throughput",
        "retractions",
        "prompt_tokens",
        "generated_tokens",
        "drafted_tokens",
        "accepted_tokens",
    ),
)


@dataclass
class _OpenCall:
    call: ControlCall
    replies: dict[int, ControlReply] = field(default_factory=dict)


class Router:
    def __init__(self, server_args: ServerArgs, port_args: PortArgs) -> None:
        self._queue_limit = server_args.max_queued_requests
        self._routing = Routing(server_args)
        self._address = port_args.scheduler_input_ipc_name
        self._inbox: Receiver[ToRouter] = Receiver(self._address, ToRouter)
        self._senders = [Sender(port_args.replica_address(i)) for i in range(server_args.dp_size)]
        self._outbox = Outbox(port_args.detokenizer_ipc_name, weight_version="")
        self._serials = itertools.count()
        self._calls: dict[int, _OpenCall] = {}
        self._votes: list[str | None] = []

    def event_loop(self) -> None:
        while True:
            for message in self._inbox.receive():
                self._handle(message)

    def _handle(self, message: ToRouter) -> None:
        match message:
            case Submit():
                self._submit(message.requests)
            case Cancel():
                self._tell_all(message)
            case ReplicaState():
                self._routing.replicas[message.dp_rank].state = message
            case UpdateVote():
                self._count_vote(message.failure)
            case ControlReply():
                self._gather(message)
            case _:
                self._ask_all(message)

    def _tell_all(self, message: Message) -> None:
        for sender in self._senders:
            sender.send(message)

    def _submit(self, requests: list[TokenizedRequest]) -> None:
        try:
            self._check_room(len(requests))
        except RequestError as error:
            for request in requests:
                self._outbox.open(request, failure_of(error))
            self._outbox.flush()
            return
        shares: dict[int, list[TokenizedRequest]] = {}
        for request in requests:
            shares.setdefault(self._routing.assign(request), []).append(request)
        for replica, share in shares.items():
            self._senders[replica].send(Submit.of(share))

    def _check_room(self, new: int) -> None:
        if self._queue_limit is not None:
            waiting = sum(replica.waiting for replica in self._routing.replicas)
            slots = sum(replica.free_slots for replica in self._routing.replicas)
            check_queue_room(self._queue_limit, waiting, new, slots)

    def _count_vote(self, failure: str | None) -> None:
        self._votes.append(failure)
        if len(self._votes) == len(self._senders):
            self._tell_all(UpdateVote(next(filter(None, self._votes), None)))
            self._votes.clear()

    def _ask_all(self, call: ControlCall) -> None:
        serial = next(self._serials)
        self._calls[serial] = _OpenCall(call)
        for replica, sender in enumerate(self._senders):
            call_id = serial * len(self._senders) + replica
            sender.send(replace(call, call_id=call_id, reply_to=self._address))

    def _gather(self, reply: ControlReply) -> None:
        serial, replica = divmod(reply.call_id, len(self._senders))
        call, replies = self._calls[serial].call, self._calls[serial].replies
        replies[replica] = reply
        if reply.success and isinstance(call, FlushCache | UpdateWeights):
            self._routing.replicas[replica].forget_all()
        if len(replies) == len(self._senders):
            del self._calls[serial]
            worst = min(replies.values(), key=lambda reply: reply.success)
            load = _total([replies[replica].load for replica in sorted(replies)])
            self._outbox.reply(
                replace(worst, call_id=call.call_id, reply_to=call.reply_to, load=load)
            )


def _total(loads: list[Load]) -> Load:
    sums = {name: sum(getattr(load, name) for load in loads) for name in _SUMMED}
    hits = sum(load.cache_hit_rate * load.prompt_tokens for load in loads)
    lengths = [load.spec_accept_length for load in loads if load.spec_accept_length]
    return replace(
        loads[0],
        **sums,
        cache_hit_rate=hits / max(1, sums["prompt_tokens"]),
        spec_accept_length=sum(lengths) / max(1, len(lengths)),
        live_values=[value for load in loads for value in load.live_values],
        replicas=loads,
    )
