"""From a schema, regex or grammar to one llguidance grammar that is safe to run."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from treadle import limits
from treadle.errors import RequestError
from treadle.grammar.lark import LarkBuilder
from treadle.messages import Grammar
from treadle.system import available_memory

logger = logging.getLogger(__name__)

_CHECKS_AT_ONCE = 4
_CACHED_GRAMMARS = 32
_LEAST_MIB = 32  # for a check; enough for a schema with 1,000 properties


class GrammarError(Exception):
    def __init__(self, problem: str, part: str | None = None) -> None:
        self.problem = problem
        self.part = part  # "answer" or "frame", if known


class GrammarCompiler:
    """Each new grammar is tried in a process of its own, so it can stall or crash nothing else."""

    def __init__(self, added_tokens: dict[str, int], vocab_size: int, workers: int = 1) -> None:
        self._added_tokens = added_tokens
        self._vocab_size = vocab_size
        self._memory_shares = 2 * _CHECKS_AT_ONCE * workers  # masks need as much as their check
        self._threads = ThreadPoolExecutor(_CHECKS_AT_ONCE, "grammar")
        self._cached_check = lru_cache(_CACHED_GRAMMARS)(self._check)

    async def compile(self, kind: str, text: str, frame: str) -> Grammar:
        """`frame` is a Lark grammar in which `@answer` is the other. Either may be empty."""
        return await asyncio.wrap_future(
            self._threads.submit(self._cached_check, kind, text, frame)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def frame_after(self, marker: str) -> str:
        """A frame that leaves the reply free up to this marker."""
        token_id = self._added_tokens.get(marker)
        lark = LarkBuilder({} if token_id is None else {marker: token_id})
        return lark.grammar(rf"{lark.anything_through(marker)} /\n{{0,2}}/ @answer")

    def _check(self, kind: str, text: str, frame: str) -> Grammar:
        share = available_memory() // self._memory_shares // 2**20
        mib = min(max(share, _LEAST_MIB), limits.MAX_GRAMMAR_MIB)
        job = {
            "kind": kind,
            "text": text,
            "frame": frame,
            "vocab_size": self._vocab_size,
            "added_tokens": self._added_tokens,
            "seconds": limits.MAX_GRAMMAR_SECONDS,
            "bytes": mib * 2**20,
        }
        check = subprocess.run(
            [sys.executable, "-P", "-m", "treadle.grammar.check"],
            input=json.dumps(job).encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # a signal to the server's group starts a drain; this runs on
        )
        if check.returncode == -signal.SIGALRM:
            raise GrammarError(f"takes more than {limits.MAX_GRAMMAR_SECONDS} s to compile")
        if check.returncode < 0:
            raise GrammarError(
                f"is too large or too deeply nested to compile in {mib} MiB of memory"
            )
        if not check.stdout:
            logger.error("Checking a grammar failed: %r", check.stderr[-2000:])
            raise RequestError("checking the grammar failed; see the server's log", status=500)
        verdict = json.loads(check.stdout)
        if "problem" in verdict:
            raise GrammarError(f"is not valid: {verdict['problem']}", verdict["part"])
        return Grammar(verdict["source"])
