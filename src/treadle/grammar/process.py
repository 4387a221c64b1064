"""The grammar process. It ends when its channel to the scheduler does.

Masks that are quick are computed as they are asked for. The others wait for a thread, on which
grammars take turns, so a slow one delays only its own requests.
"""

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from queue import PriorityQueue
from threading import Lock, Thread
from typing import NoReturn

import msgspec
from llguidance import LLTokenizer

from treadle.checkpoint.tokenizer_file import AddedToken, end_token_ids, read_tokenizer_file
from treadle.errors import ModelError
from treadle.grammar.lookahead import Lookahead
from treadle.grammar.matcher import Matcher, Vocabulary
from treadle.grammar.protocol import (
    Advance,
    Command,
    Compile,
    Look,
    Move,
    Release,
    Reply,
    Setup,
    State,
)
from treadle.ipc import Channel, channel_to_parent
from treadle.system import available_memory, limit_growth, prefer_as_oom_victim

_COMPILING_THREADS = 4  # so that one slow grammar does not hold up the others
_LEAST_GROWTH_BYTES = 64 * 2**20  # the threads' stacks count as growth
_LEAST_TURN_SECONDS = 0.001  # or all the jobs of a grammar that is not yet timed would go first
_LONGEST_STEP = 65  # tokens; a longer move takes up a grammar after a restart
_SLOW_SECONDS = 0.01  # masks that take longer have their own thread, as none can be interrupted


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[AddedToken] = []


@dataclass
class _Grammar:
    start: Future[Matcher | State]  # or why there is none
    seconds: float = 0.0  # a moving average of what its masks take
    turns: dict["_FairQueue", float] = field(default_factory=dict)  # its last in each queue


@dataclass
class _Request:
    grammar: _Grammar
    matcher: Matcher | None = None  # copied from the grammar's at its first token
    lookahead: Lookahead | None = None
    mask: bytes = b""  # of its place


class _FairQueue:
    """A thread whose time is shared equally among grammars, however many requests each has."""

    def __init__(self) -> None:
        self._jobs: PriorityQueue[tuple[float, int, Callable[[], None]]] = PriorityQueue()
        self._arrivals = count()
        self._turn = 0.0
        Thread(target=self._run, daemon=True).start()

    def put(self, grammar: _Grammar, job: Callable[[], None]) -> None:
        seconds = max(grammar.seconds, _LEAST_TURN_SECONDS)
        grammar.turns[self] = max(self._turn, grammar.turns.get(self, 0)) + seconds
        self._jobs.put((grammar.turns[self], next(self._arrivals), job))

    def _run(self) -> None:
        os.nice(5)  # of this thread alone: steps, which everybody waits for, get the cores first
        try:
            while True:
                self._turn, _, job = self._jobs.get()
                job()
        except BaseException:
            _exit_on_failure()


class _Matchers:
    def __init__(self, setup: Setup, channel: Channel) -> None:
        self._channel = channel
        self._mask_bytes = 4 * -(-setup.vocab_size // 32)
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS)
        self._late, self._slow = _FairQueue(), _FairQueue()
        self._setup, self._loading = setup, Lock()
        self._vocabulary: Vocabulary | None = None
        self._grammars: dict[str, _Grammar] = {}
        self._requests: dict[str, _Request] = {}

    def handle(self, command: Command) -> None:
        match command:
            case Compile():
                start = self._compiling.submit(self._compile, command)
                self._grammars[command.name] = _Grammar(start)
            case Advance():
                self._advance(command)
            case Look():
                self._look(command)
            case Release():
                self._requests.pop(command.name, None)
                if grammar := self._grammars.pop(command.name, None):
                    grammar.start.cancel()

    def _compile(self, command: Compile) -> Matcher | State:
        start: Matcher | State
        try:
            with self._loading:
                if not self._vocabulary:
                    self._vocabulary = _load_vocabulary(self._setup)
                    limit_growth(max(available_memory() // 2, _LEAST_GROWTH_BYTES))
            start = Matcher(self._vocabulary, command.grammar)
            start.consume_text(command.grammar.prefill)
            state = self._with_mask(start)
        except (ModelError, ValueError) as error:
            message = f"grammars cannot use this model's tokenizer: {error}"
            start = state = State(error=message, status=500)
        except BaseException:  # a Rust panic is no Exception, and nobody else would see it
            _exit_on_failure()
        self._send(Reply({command.name: state}))
        return start

    def _advance(self, command: Advance) -> None:
        deadline, states, deferred = time.monotonic() + command.seconds, {}, []
        for move in sorted(command.moves, key=lambda move: self._grammars[move.name].seconds):
            grammar = self._grammars[move.name]
            request = self._requests.setdefault(move.key, _Request(grammar))
            fits = time.monotonic() + grammar.seconds < deadline and grammar.seconds < _SLOW_SECONDS
            if fits and grammar.start.done() and len(move.token_ids) <= _LONGEST_STEP:
                states[move.key] = self._move(request, move)
            else:
                deferred.append((request, move))
        self._send(Reply(states, answers_advance=True))
        for request, move in deferred:
            request.grammar.start.add_done_callback(partial(self._defer, request, move))

    def _look(self, command: Look) -> None:
        """No move of these requests is under way, as the scheduler has their states."""
        deadline, steps = time.monotonic() + command.seconds, {}
        for key, (given, limit) in command.wishes.items():
            request = self._requests.get(key)
            if request and request.matcher and request.lookahead:
                last_start = deadline - request.grammar.seconds
                place = request.matcher, request.mask
                walk = request.lookahead.walk(*place, given, limit, last_start, self._with_mask)
                steps[key] = list(walk)
        self._send(Reply({}, answers_look=command.number, steps=steps))

    def _defer(self, request: _Request, move: Move, _: object = None) -> None:
        queue = self._late if request.grammar.seconds < _SLOW_SECONDS else self._slow
        queue.put(request.grammar, partial(self._move_late, request, move, queue))

    def _move_late(self, request: _Request, move: Move, queue: _FairQueue) -> None:
        if self._requests.get(move.key) is not request:
            return
        if queue is self._late and request.grammar.seconds >= _SLOW_SECONDS:
            self._defer(request, move)
        else:
            self._send(Reply({move.key: self._move(request, move)}))

    def _move(self, request: _Request, move: Move) -> State:
        if isinstance(start := request.grammar.start.result(), State):
            return start
        matcher = request.matcher = request.matcher or start.copy()
        for token_id in move.token_ids:
            began = time.thread_time()
            matcher.consume(token_id)
        if matcher.is_finished:
            return State(is_finished=True, error=_error_of(matcher))
        state = self._with_mask(matcher)
        assert self._vocabulary
        request.mask = state.mask
        request.lookahead = request.lookahead or Lookahead(self._vocabulary)
        request.lookahead.note(move.token_ids)
        request.grammar.seconds += (time.thread_time() - began - request.grammar.seconds) / 4
        return state

    def _with_mask(self, matcher: Matcher) -> State:
        # A tokenizer may be larger or smaller than its model.
        mask = matcher.mask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
        return State(mask, error=_error_of(matcher), only_mask_failed=bool(matcher.error))

    def _send(self, reply: Reply) -> None:
        self._channel.send(msgspec.msgpack.encode(reply))


def _load_vocabulary(setup: Setup) -> Vocabulary:
    folder = Path(setup.folder)
    content = read_tokenizer_file(folder)
    tokens = msgspec.json.decode(content, type=_TokenizerFile).added_tokens
    added = {token.content: token.id for token in tokens}
    ends = end_token_ids(folder, added, setup.eos_token_ids, setup.vocab_size)
    tokenizer = LLTokenizer(content.decode(), eos_token=ends or None)
    hidden = frozenset(t.id for t in tokens if t.special or t.id >= setup.vocab_size)
    return Vocabulary(tokenizer, added, hidden)


def _error_of(matcher: Matcher) -> str | None:
    reason = matcher.error.strip().partition("\n")[0]
    return f"the grammar cannot be followed with this model's tokens: {reason}" if reason else None


def _exit_on_failure() -> NoReturn:
    traceback.print_exc()
    os._exit(1)


def main() -> None:
    prefer_as_oom_victim()
    channel = channel_to_parent()
    commands = map(msgspec.msgpack.Decoder(Command).decode, channel)
    try:
        if isinstance(setup := next(commands, None), Setup):
            matchers = _Matchers(setup, channel)
            for command in commands:
                matchers.handle(command)
    except BaseException:
        _exit_on_failure()
    os._exit(0)  # without waiting for the threads


if __name__ == "__main__":
    main()
