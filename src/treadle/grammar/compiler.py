"""From a schema, regex or grammar to one llguidance grammar that is safe to run."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from treadle import limits
from treadle.errors import RequestError, UnavailableError
from treadle.grammar.lark import LarkBuilder
from treadle.messages import Grammar
from treadle.system import available_memory

logger = logging.getLogger(__name__)

MAX_OPEN_CHECKS = 128  # in each worker, running or waiting
_CHECKS_AT_ONCE = 4
_CACHED_GRAMMARS = 1024
_CACHED_CHARS = 64 * 2**20
_LEAST_MIB = 32  # for a check; enough for a schema with 1,000 properties


class GrammarError(Exception):
    def __init__(self, problem: str, part: str | None = None) -> None:
        self.problem = problem
        self.part = part  # "answer", "frame" or "prefill", if known


class _Job(NamedTuple):
    kind: str
    text: str
    frame: str
    prefill: str


@dataclass
class _Check:
    outcome: asyncio.Future[Grammar] = field(init=False)
    waiters: int = 1
    process: subprocess.Popen[bytes] | None = None


class GrammarCompiler:
    """Each new grammar is tried in a process of its own, so it can stall or crash nothing else."""

    def __init__(self, added_tokens: dict[str, int], vocab_size: int, workers: int = 1) -> None:
        self._added_tokens = added_tokens
        self._vocab_size = vocab_size
        self._memory_shares = 2 * _CHECKS_AT_ONCE * workers  # masks need as much as their check
        self._threads = ThreadPoolExecutor(_CHECKS_AT_ONCE, "grammar")
        self._checks: dict[_Job, _Check] = {}
        self._cache: OrderedDict[_Job, Grammar] = OrderedDict()  # the last used is last
        self._cached_chars = 0

    async def compile(self, kind: str, text: str, frame: str, prefill: str = "") -> Grammar:
        """`frame` is a Lark grammar in which `@answer` is the other. Either may be empty.

        `kind` is a grammar's request field. `prefill` is the reply's start, which the prompt has.
        """
        job = _Job(kind, text, frame, prefill)
        if job in self._cache:
            self._cache.move_to_end(job)
            return self._cache[job]
        if check := self._checks.get(job):
            check.waiters += 1
        else:
            check = self._start(job)
        try:
            grammar = await asyncio.shield(check.outcome)
        finally:
            check.waiters -= 1
            if not check.waiters:
                del self._checks[job]
                check.outcome.cancel()
                if check.process:
                    check.process.kill()
        self._remember(job, grammar)
        return grammar

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def frame_after(self, marker: str) -> str:
        """A frame that leaves the reply free up to this marker."""
        token_id = self._added_tokens.get(marker)
        lark = LarkBuilder({} if token_id is None else {marker: token_id})
        return lark.grammar(rf"{lark.anything_through(marker)} /\n{{0,2}}/ @answer")

    def _start(self, job: _Job) -> _Check:
        if len(self._checks) >= MAX_OPEN_CHECKS:
            raise UnavailableError(f"{MAX_OPEN_CHECKS} new grammars are being compiled already")
        check = self._checks[job] = _Check()
        check.outcome = asyncio.wrap_future(self._threads.submit(self._run, job, check))
        return check

    def _remember(self, job: _Job, grammar: Grammar) -> None:
        if job not in self._cache:
            self._cache[job] = grammar
            self._cached_chars += _chars(job, grammar)
        while len(self._cache) > _CACHED_GRAMMARS or self._cached_chars > _CACHED_CHARS:
            self._cached_chars -= _chars(*self._cache.popitem(last=False))

    def _run(self, job: _Job, check: _Check) -> Grammar:
        try:
            share = available_memory() // self._memory_shares // 2**20
            check.process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "treadle.grammar.check"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # a signal to the server's group starts a drain
            )
        except OSError as error:
            raise UnavailableError(f"a new grammar cannot be compiled now: {error}") from None
        if not check.waiters:  # they left as it started
            process.kill()
        mib = min(max(share, _LEAST_MIB), limits.MAX_GRAMMAR_MIB)
        setting = {
            "vocab_size": self._vocab_size,
            "added_tokens": self._added_tokens,
            "seconds": limits.MAX_GRAMMAR_SECONDS,
            "bytes": mib * 2**20,
        }
        output, log = process.communicate(json.dumps(job._asdict() | setting).encode())
        if process.returncode == -signal.SIGKILL:
            raise UnavailableError("compiling the grammar was killed, as when memory runs out")
        if process.returncode == -signal.SIGALRM:
            raise GrammarError(f"takes more than {limits.MAX_GRAMMAR_SECONDS} s to compile")
        if process.returncode < 0:
            raise GrammarError(
                f"is too large or too deeply nested to compile in {mib} MiB of memory"
            )
        if not output:
            logger.error("Checking a grammar failed: %r", log[-2000:])
            raise RequestError("checking the grammar failed; see the server's log", status=500)
        verdict = json.loads(output)
        if "problem" in verdict:
            raise GrammarError(verdict["problem"], verdict["part"])
        return msgspec.convert(verdict, Grammar)


def _chars(job: _Job, grammar: Grammar) -> int:
    return sum(map(len, job)) + len(grammar.source)
