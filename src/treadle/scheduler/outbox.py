"""What the scheduler tells the detokenizer, gathered into one message per step."""

import time

from treadle.errors import RequestError
from treadle.ipc import Sender
from treadle.messages import (
    ControlReply,
    Finish,
    Opened,
    Output,
    StepOutput,
    TextOptions,
    TokenizedRequest,
)
from treadle.scheduler.sequence import Sequence

MAX_HELD_TOKENS = 256  # of output that nobody is waiting for; fewer if they have logprobs
_PROMPT_TAIL = 8


def failure_of(error: RequestError) -> Finish:
    return Finish("abort", message=error.message, status=error.status)


class Outbox:
    def __init__(self, address: str, weight_version: str) -> None:
        self.weight_version = weight_version
        self._sender = Sender(address)
        self._outputs: list[Output] = []
        self._opened: list[Opened] = []
        self._last_text: TextOptions | None = None

    def open(self, request: TokenizedRequest, refusal: Finish | None = None) -> None:
        """Say that a request is queued, or why it is not."""
        same_text = bool(self._opened) and request.text is self._last_text
        self._last_text = request.text
        self._opened.append(
            Opened(
                key=request.key,
                rid=request.rid,
                reply_to=request.reply_to,
                prompt_tokens=len(request.input_ids),
                prompt_tail=request.input_ids[-_PROMPT_TAIL:],
                text=None if same_text else request.text,
                min_new_tokens=request.sampling.min_new_tokens,
                custom_params=request.custom_params,
                call=request.call,
                same_text=same_text,
                is_warmup=request.is_warmup,
            )
        )
        self._outputs.append(Output(key=request.key, finish=refusal))

    def offer(self, sequence: Sequence) -> None:
        """Report new tokens only if somebody acts on them: each message wakes two processes."""
        held = len(sequence.token_ids) - sequence.sent
        text, logprobs = sequence.request.text, sequence.request.logprobs
        width = 1 + logprobs.top + len(logprobs.token_ids) if logprobs else 1
        size = (held + len(sequence.prompt_logprobs)) * width
        is_watched = sequence.request.stream or (text and (text.stop or text.stop_regex))
        if (held and is_watched) or size >= MAX_HELD_TOKENS:
            self.report(sequence)

    def report(self, sequence: Sequence, finish: Finish | None = None) -> None:
        sequence.stats.reported_at = time.time()
        output = Output(
            key=sequence.request.key,
            token_ids=sequence.token_ids[sequence.sent :],
            logprobs=sequence.logprobs,
            prompt_logprobs=sequence.prompt_logprobs,
            pooled=sequence.pooled,
            cached_tokens=sequence.cached_tokens,
            weight_version=self.weight_version,
            stats=sequence.stats,
            finish=finish,
        )
        sequence.sent, sequence.logprobs, sequence.prompt_logprobs = len(sequence.token_ids), [], []
        self._outputs.append(output)

    def reply(self, reply: ControlReply) -> None:
        self.flush()
        self._sender.send(reply)

    def flush(self) -> None:
        if self._outputs:
            self._sender.send(StepOutput(self._outputs, self._opened))
            self._outputs, self._opened = [], []

    def close(self) -> None:
        self._sender.close()
