"""Each open request's place in its grammar, as the scheduler knows it."""

import logging
import subprocess
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec

from treadle import ipc
from treadle.errors import RequestError
from treadle.grammar.protocol import Advance, Command, Compile, Release, Reply, Setup, State
from treadle.messages import TokenizedRequest

logger = logging.getLogger(__name__)

_PROCESS_DIED = State(error="the grammar process died; see the server's log", status=500)


class Grammars:
    """`mask` and `is_finished` raise `RequestError` for one request.

    If the process dies, the requests that it served fail, and the next grammar starts another.
    """

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._setup = Setup(str(folder), vocab_size, list(eos_token_ids))
        self._channel: ipc.Channel | None = None
        self._decoder = msgspec.msgpack.Decoder(Reply)
        self._serials = count()
        self._names: dict[str, str] = {}  # of the grammars in use, by source
        self._users: Counter[str] = Counter()  # by name
        self._requests: dict[str, tuple[str, str]] = {}  # each one's source and its name, by key
        # By a grammar's name, and by the key of a request that has a token. None is on its way.
        self._states: dict[str, State | None] = {}

    def add(self, request: TokenizedRequest) -> None:
        """Start compiling the grammar of a request that has one."""
        assert request.sampling.grammar
        self._receive(wait=False)  # so that a death before this request is not its own
        if not self._channel:
            self._start_process()
        source = request.sampling.grammar.source
        if source not in self._names:
            name = self._names[source] = f"grammar {next(self._serials)}"
            self._states[name] = None
            self._send(Compile(name, source))
        self._requests[request.key] = source, self._names[source]
        self._users[self._names[source]] += 1

    def is_ready(self, key: str) -> bool:
        if self._known_state(key) is None:
            self._receive(wait=False)
        return self._known_state(key) is not None

    def remove(self, key: str) -> None:
        if key not in self._requests:
            return
        source, name = self._requests.pop(key)
        self._release(key)
        self._users[name] -= 1
        if not self._users[name]:
            del self._users[name]
            self._release(name)
            if self._names.get(source) == name:
                del self._names[source]

    def mask(self, key: str) -> bytes:
        """Token `t` is allowed next if bit `t % 8` of byte `t // 8` is set. Whole 32-bit words."""
        return _checked(self._state(key, with_mask=True)).mask

    def advance(self, tokens: dict[str, int]) -> None:
        """Move these requests on by their sampled tokens. Their masks are computed meanwhile."""
        moves = [
            (key, self._requests[key][1], token)
            for key, token in tokens.items()
            if not self._state(key, with_mask=True).error
        ]
        if self._channel:
            self._states |= {key: None for key, _, _ in moves}
            self._send(Advance(moves))

    def is_finished(self, key: str) -> bool:
        """Whether the grammar allows nothing more."""
        state = self._state(key, with_mask=False)
        return not state.only_mask_failed and _checked(state).is_finished

    def _known_state(self, key: str) -> State | None:
        return self._states[key if key in self._states else self._requests[key][1]]

    def _state(self, key: str, *, with_mask: bool) -> State:
        while (state := self._known_state(key)) is None or (with_mask and state.awaits_mask):
            self._receive(wait=True)
        return state

    def _start_process(self) -> None:
        try:  # sending never blocks, so no step waits for a process that is busy
            process, self._channel = ipc.spawn("treadle.grammar.process", blocking=False)
        except OSError as error:
            raise RequestError(f"the grammar process cannot start: {error}", status=503) from None
        self._stop_process = weakref.finalize(self, _stop, process, self._channel)
        self._send(self._setup)

    def _release(self, name: str) -> None:
        if name in self._states:
            del self._states[name]
            self._send(Release(name))

    def _send(self, command: Command) -> None:
        if self._channel:
            self._channel.send(msgspec.msgpack.encode(command))

    def _receive(self, *, wait: bool) -> None:
        if not self._channel:
            return
        states: Reply = {}
        try:
            with suppress(TimeoutError):
                while True:
                    states |= self._decoder.decode(self._channel.receive(None if wait else 0))
                    wait = False
        except ConnectionError:
            status, self._channel = self._stop_process(), None
            logger.error("The grammar process ended with status %d; its requests fail", status)
            states = dict.fromkeys(self._states, _PROCESS_DIED)
            self._names.clear()
        self._states |= {name: state for name, state in states.items() if name in self._states}


def _stop(process: subprocess.Popen[bytes], channel: ipc.Channel) -> int:
    channel.close()
    process.kill()
    return process.wait()


def _checked(state: State) -> State:
    if state.error:
        raise RequestError(state.error, status=state.status)
    return state
