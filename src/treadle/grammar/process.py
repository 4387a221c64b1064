"""The grammar process. It ends when its channel to the scheduler does."""

import os
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import NoReturn

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from treadle.checkpoint.tokenizer_file import AddedToken, end_token_ids, read_tokenizer_file
from treadle.errors import ModelError
from treadle.grammar.protocol import Advance, Command, Compile, Release, Reply, Setup, State
from treadle.ipc import Channel, channel_to_parent
from treadle.system import available_memory, limit_growth, prefer_as_oom_victim

_COMPILING_THREADS = 4  # so that one slow grammar does not hold up the others
_LEAST_GROWTH_BYTES = 64 * 2**20  # the threads' stacks count as growth


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[AddedToken] = []


class _Matchers:
    """Requests with one grammar share its compiled form, which each copies at its first token."""

    def __init__(self, setup: Setup, channel: Channel) -> None:
        self._channel = channel
        self._mask_bytes = 4 * -(-setup.vocab_size // 32)
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS)
        self._setup, self._loading = setup, Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled: dict[str, Future[LLMatcher | None]] = {}
        self._matchers: dict[str, LLMatcher] = {}

    def handle(self, command: Command) -> None:
        match command:
            case Compile():
                self._compiled[command.name] = self._threads.submit(self._compile, command)
            case Advance():
                states = {
                    key: self._advance(key, name, token) for key, name, token in command.moves
                }
                self._send(states)
                if going_on := [key for key, state in states.items() if state.awaits_mask]:
                    self._send({key: self._with_mask(self._matchers[key]) for key in going_on})
            case Release():
                self._matchers.pop(command.name, None)
                if compiled := self._compiled.pop(command.name, None):
                    compiled.cancel()

    def _compile(self, command: Compile) -> LLMatcher | None:
        matcher, limits = None, LLParserLimits(verbose_errors=False)
        try:
            with self._loading:
                if not self._tokenizer:
                    self._tokenizer = _load_tokenizer(self._setup)
                    limit_growth(max(available_memory() // 2, _LEAST_GROWTH_BYTES))
            matcher = LLMatcher(self._tokenizer, command.source, log_level=0, limits=limits)
            state = self._with_mask(matcher)
        except (ModelError, ValueError) as error:
            state = State(error=f"grammars cannot use this model's tokenizer: {error}", status=500)
        except BaseException:  # a Rust panic is no Exception, and nobody else would see it
            _exit_on_failure()
        self._send({command.name: state})
        return matcher

    def _advance(self, key: str, name: str, token_id: int) -> State:
        if key not in self._matchers:
            start = self._compiled[name].result()
            assert start, "a grammar that failed has no tokens"
            self._matchers[key] = start.deep_copy()
        matcher = self._matchers[key]
        matcher.consume_token(token_id)
        return State(is_finished=matcher.is_stopped(), error=_error_of(matcher))

    def _with_mask(self, matcher: LLMatcher) -> State:
        # A tokenizer may be larger or smaller than its model.
        mask = matcher.compute_bitmask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
        return State(mask, error=_error_of(matcher), only_mask_failed=matcher.is_error())

    def _send(self, reply: Reply) -> None:
        self._channel.send(msgspec.msgpack.encode(reply))


def _load_tokenizer(setup: Setup) -> LLTokenizer:
    folder = Path(setup.folder)
    content = read_tokenizer_file(folder)
    added = {
        t.content: t.id for t in msgspec.json.decode(content, type=_TokenizerFile).added_tokens
    }
    ends = end_token_ids(folder, added, setup.eos_token_ids, setup.vocab_size)
    return LLTokenizer(content.decode(), eos_token=ends or None)


def _error_of(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    reason = matcher.get_error().strip().partition("\n")[0]
    return f"the grammar cannot be followed with this model's tokens: {reason}"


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
