"""The process that turns token ids into text and sends each output to the worker that owns it."""

import codecs
import logging
from collections import defaultdict

from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.ipc import Receiver, Sender
from treadle.messages import (
    Cancel,
    ControlReply,
    Finish,
    Message,
    Opened,
    Output,
    StepOutput,
    ToDetokenizer,
    WorkerOutput,
)
from treadle.text.stop_patterns import PatternBudget
from treadle.text.stops import Stops, StopScanner
from treadle.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class IncrementalText:
    """One request's text. It goes token by token, so the grouping of tokens changes nothing."""

    def __init__(self, vocabulary: Vocabulary, request: Opened, stops: Stops) -> None:
        options = stops.options
        self._vocabulary = vocabulary
        self._hidden = vocabulary.special_ids if options.skip_special_tokens else frozenset()
        self._keeps_stop = options.no_stop_trim
        self._scanner = StopScanner(stops) if options.stop or options.stop_regex else None
        self._tokens_before_stops = request.min_new_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strips_space = vocabulary.strips_first_space
        if options.continues_prompt:
            for token_id in request.prompt_tail:
                self._decode(token_id)

    def add_text(self, output: Output) -> None:
        """Set `output.text`. At a stop string, cut the output after that token and finish it."""
        token_ids, finish = output.token_ids, output.finish
        if finish and isinstance(finish.matched, int) and not self._keeps_stop:
            token_ids = token_ids[:-1]
        for count, token_id in enumerate(token_ids, 1):
            text = self._decode(token_id)
            if self._scanner:
                self._tokens_before_stops -= 1
                text, stop = self._scanner.feed(text, may_stop=self._tokens_before_stops <= 0)
                if stop is not None:
                    output.text += text
                    del output.token_ids[count:], output.logprobs[count:]
                    output.finish = Finish("stop", matched=stop)
                    return
            output.text += text
        if finish:
            may_stop = self._tokens_before_stops <= 0
            held, stop = self._scanner.finish(may_stop=may_stop) if self._scanner else ("", None)
            output.text += held
            if stop is None:
                output.text += self._utf8.decode(b"", final=True)
            elif not finish.status:
                output.finish = Finish("stop", matched=stop)

    def _decode(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        data = self._vocabulary.token_bytes(token_id)
        if self._strips_space and data:
            data, self._strips_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)


class _OpenRequest:
    __slots__ = ("held", "opened", "text")

    def __init__(self, opened: Opened, vocabulary: Vocabulary, stops: Stops | None) -> None:
        self.opened = opened
        self.text = IncrementalText(vocabulary, opened, stops) if stops else None
        self.held = ""  # at the wish of `hold_back`


class DetokenizerManager:
    """Subclasses may override `transform_text`, `hold_back` and `on_request_finished`.

    If one of them raises, that request alone fails: a `RequestError` reaches its caller.
    """

    def __init__(self, server_args: ServerArgs, port_args: PortArgs) -> None:
        self.server_args = server_args
        self.port_args = port_args
        self._vocabulary = Vocabulary(fetch_metadata(server_args.model_path, server_args.revision))
        self._receiver: Receiver[ToDetokenizer] = Receiver(
            port_args.detokenizer_ipc_name, ToDetokenizer
        )
        self._senders: dict[str, Sender] = {}
        self._open: dict[str, _OpenRequest] = {}

    def transform_text(self, request: Opened, text: str) -> str:
        """Override to change each piece of a reply, after stop strings are cut from it."""
        return text

    def hold_back(self, request: Opened, text: str) -> int:
        """Override to keep together what `transform_text` must see whole.

        Return how many characters at the end of `text` wait for the next piece, or for the end.
        """
        return 0

    def on_request_finished(self, request: Opened, finish: Finish) -> None:
        """Override to drop what you keep under `request.key`. It is called once per request."""

    def event_loop(self) -> None:
        while True:
            for message in self._receiver.receive():
                if isinstance(message, ControlReply):
                    self._send(message.reply_to, message)
                else:
                    self._handle_step(message)

    def close(self) -> None:
        self._receiver.close()
        for sender in self._senders.values():
            sender.close()

    def _handle_step(self, step: StepOutput) -> None:
        self._open_requests(step.opened)
        by_worker: dict[str, list[Output]] = {}
        ended_here = []
        for output in step.outputs:
            request = self._open.get(output.key)
            if request is None:  # it ended here, and the scheduler had not heard yet
                continue
            was_running = output.finish is None
            self._process(request, output)
            by_worker.setdefault(request.opened.reply_to, []).append(output)
            if output.finish:
                del self._open[output.key]
                if was_running:
                    ended_here.append(output.key)
        if ended_here:
            self._send(self.port_args.scheduler_input_ipc_name, Cancel(ended_here))
        for address, outputs in by_worker.items():
            self._send(address, WorkerOutput(outputs))

    def _open_requests(self, requests: list[Opened]) -> None:
        """The replies to a call open together, so they can share their stops and their budget."""
        budgets: dict[str, PatternBudget] = defaultdict(PatternBudget)
        stops = None
        for opened in requests:
            if opened.same_text:
                opened.text = stops.options if stops else None
            else:
                budget = budgets[opened.call or opened.key]
                stops = Stops(opened.text, budget) if opened.text else None
            self._open[opened.key] = _OpenRequest(opened, self._vocabulary, stops)

    def _process(self, request: _OpenRequest, output: Output) -> None:
        try:
            self._add_text(request, output)
        except Exception as error:
            _fail(request.opened, output, error)
        if output.finish:
            try:
                self.on_request_finished(request.opened, output.finish)
            except Exception as error:
                _fail(request.opened, output, error)

    def _add_text(self, request: _OpenRequest, output: Output) -> None:
        if request.text is None:
            return
        request.text.add_text(output)
        text = request.held + output.text
        if text:
            held = 0 if output.finish else self.hold_back(request.opened, text)
            cut = max(0, len(text) - held)
            request.held = text[cut:]
            piece = self.transform_text(request.opened, text[:cut]) if cut else ""
            if not isinstance(piece, str):  # it would spoil the message that other requests share
                raise TypeError(f"transform_text must return text, not {piece!r}")
            output.text = piece

    def _send(self, address: str, message: Message) -> None:
        if address not in self._senders:
            self._senders[address] = Sender(address)
        self._senders[address].send(message)


def _fail(request: Opened, output: Output, error: Exception) -> None:
    output.text, output.token_ids, output.logprobs = "", [], []  # they may be what was to be hidden
    if isinstance(error, RequestError):
        output.finish = Finish("abort", message=error.message, status=error.status)
        return
    logger.error("Detokenizing request %r failed", request.rid, exc_info=error)
    output.finish = Finish("abort", message="detokenizing failed; see the server's log", status=500)
