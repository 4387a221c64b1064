"""Each open request's place in its grammar, as the scheduler knows it."""

import logging
import subprocess
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import msgspec

from treadle import ipc
from treadle.errors import RequestError, UnavailableError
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
    Step,
)
from treadle.messages import Grammar, TokenizedRequest

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.002  # for the masks of a step's drafts
_GRACE_SECONDS = 0.005  # for the process to wake and answer


@dataclass
class _Request:
    grammar: Grammar
    name: str  # the grammar's
    token_ids: list[int] = field(default_factory=list)
    sent: int = 0  # how many of them this process has had
    is_slow: bool = False  # its last mask came late, so the next is not waited for


class Grammars:
    """`mask` and `is_finished` wait until `has_state`, and raise `RequestError` for one request.

    If the process dies, as it does past its share of memory, a new one takes up the grammars one
    by one. If that dies too, only the grammar that it was taking up fails.
    """

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._setup = Setup(str(folder), vocab_size, list(eos_token_ids))
        self._channel: ipc.Channel | None = None
        self._decoder = msgspec.msgpack.Decoder(Reply)
        self._serials = count()
        self._names: dict[Grammar, str] = {}  # of the grammars in use
        self._users: Counter[str] = Counter()  # by name
        self._requests: dict[str, _Request] = {}  # by key
        # By a grammar's name, and by the key of a request that has a token. None is on its way.
        self._states: dict[str, State | None] = {}
        self._unanswered = 0  # `Advance` commands
        self._look = -2  # the number of the last, and its answer
        self._steps: dict[str, list[Step]] | None = None
        self._lost: dict[str, Grammar] = {}  # those that the new process has yet to take up
        self._restoring: Grammar | None = None
        self._unrestored: set[str] = set()  # the states that it has yet to send

    def add(self, request: TokenizedRequest) -> None:
        """Start compiling the grammar of a request that has one."""
        grammar = request.sampling.grammar
        assert grammar
        self.receive()
        if grammar not in self._names:
            name = f"grammar {next(self._serials)}"
            if self._restoring:
                self._lost[name] = grammar
            else:
                self._compile(name, grammar)
            self._names[grammar], self._states[name] = name, None
        self._requests[request.key] = _Request(grammar, self._names[grammar])
        self._users[self._names[grammar]] += 1

    def has_state(self, key: str) -> bool:
        return self._known_state(key) is not None

    def is_ready(self, key: str) -> bool:
        if not self.has_state(key):
            self.receive()
        return self.has_state(key)

    def remove(self, key: str) -> None:
        if not (request := self._requests.pop(key, None)):
            return
        self._release(key)
        self._users[request.name] -= 1
        if not self._users[request.name]:
            del self._users[request.name]
            self._release(request.name)
            if self._names.get(request.grammar) == request.name:
                del self._names[request.grammar]
        self._restore_next()

    def mask(self, key: str) -> bytes:
        """Token `t` is allowed next if bit `t % 8` of byte `t // 8` is set. Whole 32-bit words."""
        return _checked(self._state(key)).mask

    def is_finished(self, key: str) -> bool:
        """Whether the grammar allows nothing more."""
        state = self._state(key)
        return not state.only_mask_failed and _checked(state).is_finished

    def advance(self, tokens: dict[str, list[int]], seconds: float = 0.0) -> None:
        """Move these requests on by their tokens, and wait for the states that `seconds` allow."""
        keys = [key for key in tokens if not self._state(key).error]
        for key in keys:
            self._requests[key].token_ids += tokens[key]
            self._states[key] = None
        self._send_moves((k for k in keys if self._requests[k].name not in self._lost), seconds)
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        if any(not self._requests[key].is_slow for key in keys):
            while self._unanswered == 1 and (left := deadline - time.monotonic()) > 0:
                self.receive(left)

    def look_ahead(self, wishes: dict[str, tuple[list[int], int]]) -> dict[str, list[Step]]:
        """Follow each draft, and go on from it. A grammar that is slow or busy gives no steps."""
        quick = {key: it for key, it in wishes.items() if not self._requests[key].is_slow}
        self._steps = None
        if quick and not (self._unanswered or self._restoring):
            self._look = next(self._serials)
            self._send(Look(self._look, quick, _LOOK_SECONDS))
            deadline = time.monotonic() + _LOOK_SECONDS + _GRACE_SECONDS
            while (
                self._steps is None and self._channel and (left := deadline - time.monotonic()) > 0
            ):
                self.receive(left)
        return {key: [] for key in wishes} | (self._steps or {})

    def receive(self, timeout: float | None = 0) -> None:
        """Take in all replies, after waiting that long for the first."""
        try:
            with suppress(TimeoutError):
                while self._channel:
                    self._take(self._decoder.decode(self._channel.receive(timeout)))
                    timeout = 0
        except ConnectionError:
            self._note_death()
        self._restore_next()

    def _known_state(self, key: str) -> State | None:
        return self._states[key if key in self._states else self._requests[key].name]

    def _state(self, key: str) -> State:
        while (state := self._known_state(key)) is None:
            self.receive(None)
        return state

    def _take(self, reply: Reply) -> None:
        if reply.answers_look == self._look:
            self._steps = reply.steps
        self._unanswered -= reply.answers_advance
        self._unrestored.difference_update(reply.states)
        for name in reply.states.keys() & self._states.keys():
            self._states[name] = reply.states[name]
            if name in self._requests:
                self._requests[name].is_slow = not reply.answers_advance

    def _compile(self, name: str, grammar: Grammar) -> None:
        if not self._channel:
            try:  # sending never blocks, so no step waits for a process that is busy
                process, self._channel = ipc.spawn("treadle.grammar.process", blocking=False)
            except OSError as error:
                raise UnavailableError(f"the grammar process cannot start: {error}") from None
            self._stop_process = weakref.finalize(self, _stop, process, self._channel)
            self._send(self._setup)
        self._send(Compile(name, grammar))

    def _send_moves(self, keys: Iterable[str], seconds: float) -> None:
        moves = []
        for key in keys:
            request = self._requests[key]
            moves.append(Move(key, request.name, request.token_ids[request.sent :]))
            request.sent = len(request.token_ids)
        if moves:
            self._unanswered += 1
            self._send(Advance(moves, seconds))

    def _release(self, name: str) -> None:
        self._lost.pop(name, None)
        self._unrestored.discard(name)
        if name in self._states:
            del self._states[name]
            self._send(Release(name))

    def _send(self, command: Command) -> None:
        if self._channel:
            self._channel.send(msgspec.msgpack.encode(command))

    def _note_death(self) -> None:
        status, self._channel, self._unanswered = self._stop_process(), None, 0
        logger.error("The grammar process ended with status %d", status)
        if self._restoring and self._unrestored:
            self._fail(self._restoring, "the grammar process ran out of memory or died on it")
        self._unrestored.clear()
        self._lost = {name: grammar for grammar, name in self._names.items()}
        for request in self._requests.values():
            request.sent = 0

    def _restore_next(self) -> None:
        while not self._unrestored:
            if not self._lost:
                self._restoring = None
                return
            name = next(iter(self._lost))
            self._restoring = self._lost.pop(name)
            try:
                self._compile(name, self._restoring)
            except UnavailableError as error:
                self._fail(self._restoring, error.message)
                continue
            keys = [key for key in self._moved_keys(name) if self._states[key] is None]
            self._send_moves(keys, 0.0)
            self._unrestored = {name, *keys}

    def _fail(self, grammar: Grammar, reason: str) -> None:
        name = self._names.pop(grammar)
        state = State(error=f"the grammar cannot be followed now: {reason}", status=503)
        self._states |= dict.fromkeys([name, *self._moved_keys(name)], state)

    def _moved_keys(self, name: str) -> list[str]:
        return [key for key, r in self._requests.items() if r.name == name and r.token_ids]


def _stop(process: subprocess.Popen[bytes], channel: ipc.Channel) -> int:
    channel.close()
    process.kill()
    return process.wait()


def _checked(state: State) -> State:
    if state.error:
        raise RequestError(state.error, status=state.status)
    return state
