"""A real scheduler in the test's own thread, driven turn by turn through its sockets."""

from dataclasses import dataclass, field
from itertools import count

from tests.scheduler.fake_runner import FakeRunner, Work, hashed
from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.ipc import Receiver, Sender
from treadle.messages import (
    ControlReply,
    Finish,
    GetLoad,
    RequestStats,
    Sampling,
    Submit,
    ToDetokenizer,
    TokenizedRequest,
)
from treadle.planner.ranks import Ranks
from treadle.scheduler.scheduler import Scheduler
from treadle.units import PAGE_SIZE

_numbers = count(1)


def text(length):
    """Token ids that no other call returns."""
    return [next(_numbers) for _ in range(length)]


def request(key, input_ids, new=4, sampling=None, **fields):
    return TokenizedRequest(
        key=key,
        rid=fields.pop("rid", key),
        reply_to="worker",
        input_ids=input_ids,
        sampling=Sampling(max_new_tokens=new, **(sampling or {})),
        **fields,
    )


def continuation(input_ids, new, model=hashed):
    tokens = list(input_ids)
    for _ in range(new):
        tokens.append(model(tokens))
    return tokens[len(input_ids) :]


@dataclass
class Reply:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    pooled: bytes = b""
    outputs: int = 0
    cached_tokens: int = 0
    weight_version: str = ""
    stats: RequestStats | None = None
    finish: Finish | None = None

    def add(self, output):
        assert self.finish is None, "an output after the end"
        assert self.outputs or not output.token_ids, "the first output must be empty"
        assert not (output.prompt_logprobs and self.token_ids)
        self.outputs += 1
        self.pooled += output.pooled
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.cached_tokens, self.weight_version = output.cached_tokens, output.weight_version
        self.stats, self.finish = output.stats, output.finish


class Recording:
    """The real runner, with a record of its steps, and room for drafts on any machine."""

    free_tokens_per_step = 16

    def __init__(self, runner):
        self._runner = runner
        self.steps = []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def submit(self, chunks):
        self.steps.append([Work(c.request.key, c.start, c.end, len(c.draft), "") for c in chunks])
        return self._runner.submit(chunks)


class Rig:
    def __init__(self, pages=256, runner=None, scheduler_class=Scheduler, **flags):
        tokens = pages * PAGE_SIZE
        self.runner = runner or FakeRunner(pages)
        pools = getattr(self.runner, "pool_flags", {})
        flags = {"context_length": tokens, "max_running_requests": 32, **pools, **flags}
        self.args = ServerArgs("first", max_total_tokens=tokens, **flags)
        name = f"inproc://rig-{next(_numbers)}"
        ports = PortArgs("", f"{name}-in", f"{name}-out", "")
        self._receiver = Receiver(ports.detokenizer_ipc_name, ToDetokenizer)
        self.scheduler = scheduler_class(self.args, ports, Ranks(), self.runner)
        self._sender = Sender(ports.scheduler_input_ipc_name)
        self.submitted = []
        self.requests = {}
        self.replies = {}
        self.control_replies = {}
        self.messages = 0

    def __getitem__(self, key):
        return self.replies[key]

    def send(self, message):
        self._sender.send(message)

    def submit(self, *requests):
        self.submitted += [r.key for r in requests]
        self.requests |= {r.key: r for r in requests}
        self.send(Submit(list(requests)))

    def call(self, control):
        """Send a control call, take a turn, and return the reply if it has come."""
        control.call_id = next(_numbers)
        self.send(control)
        self.turn()
        return self.control_replies.get(control.call_id)

    def load(self):
        return self.call(GetLoad()).load

    def turn(self, times=1):
        for _ in range(times):
            self.scheduler._turn(0)
            self.read()

    def read(self, timeout=0):
        for message in self._receiver.receive(timeout):
            self.messages += 1
            if isinstance(message, ControlReply):
                assert message.call_id not in self.control_replies
                self.control_replies[message.call_id] = message
                continue
            for opened in message.opened:
                assert opened.key not in self.replies
                self.replies[opened.key] = Reply()
            for output in message.outputs:
                self.replies[output.key].add(output)

    def has_ended(self, key):
        return key in self.replies and self[key].finish is not None

    def run(self, *requests):
        """Submit each request, and take turns until all that were ever submitted have ended."""
        for one in requests:
            self.submit(one)
        for _ in range(20_000):
            self.turn()
            if all(map(self.has_ended, self.submitted)):
                return
        raise AssertionError("some requests never ended")

    def work(self, key=None):
        return [w for step in self.runner.steps for w in step if key in (None, w.key)]

    def computed(self, key=None):
        return sum(work.end - work.start for work in self.work(key))

    def start_order(self):
        return list(dict.fromkeys(work.key for work in self.work()))

    def close(self):
        self.scheduler.close()
        self._sender.close()
        self._receiver.close()
