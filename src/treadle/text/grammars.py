"""From a request's schema, regex or grammar to one llguidance grammar that is safe to run."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from treadle.config.machine import available_memory
from treadle.errors import RequestError
from treadle.messages import Grammar
from treadle.text import limits
from treadle.text.fields import Fields
from treadle.text.inputs import GenerateInput
from treadle.text.parsers.lark import LarkBuilder
from treadle.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

GRAMMAR_KEYS = ("json_schema", "regex", "ebnf", "lark", "structural_tag")
_CHECKS_AT_ONCE = 4
_CACHED_GRAMMARS = 32
_LEAST_MIB = 32  # for a check; enough for a schema with 1,000 properties


class _Refusal(Exception):
    def __init__(self, problem: str, part: str | None = None) -> None:
        self.problem = problem
        self.part = part


class GrammarCompiler:
    """Each new grammar is tried in a process of its own, so it can stall or crash nothing else."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, workers: int = 1) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._memory_shares = 2 * _CHECKS_AT_ONCE * workers  # masks need as much as their check
        self._threads = ThreadPoolExecutor(_CHECKS_AT_ONCE, "grammar")
        self._cached_check = lru_cache(_CACHED_GRAMMARS)(self._check)

    async def compile(self, request: GenerateInput) -> Grammar | None:
        params = Fields(request.sampling_params, request.field_names)
        keys = [key for key in GRAMMAR_KEYS if params.get(key) is not None]
        if len(keys) > 1:
            raise params.error(keys[1], f"cannot be used together with {params.name(keys[0])}")
        key, text = (keys[0], _as_text(params, keys[0])) if keys else ("", "")
        frame_key, frame = "grammar_frame", request.grammar_frame or ""
        if after := params.string("grammar_after", "", limits.MAX_STOP_CHARS):
            if not key:
                raise params.error("grammar_after", f"needs one of {', '.join(GRAMMAR_KEYS)}")
            frame_key, frame = "grammar_after", self._frame_after(after)
        if not (key or frame):
            return None
        if len(frame) > limits.MAX_GRAMMAR_CHARS:
            problem = f"needs a grammar of more than {limits.MAX_GRAMMAR_CHARS} characters"
            raise params.error(frame_key, problem)
        work = self._threads.submit(self._cached_check, key, text, frame)
        try:
            return await asyncio.wrap_future(work)
        except _Refusal as refusal:
            at_fault = frame_key if refusal.part == "frame" or not key else key
            raise params.error(at_fault, refusal.problem) from None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _frame_after(self, marker: str) -> str:
        token_id = self._tokenizer.added_tokens.get(marker)
        lark = LarkBuilder({} if token_id is None else {marker: token_id})
        return lark.grammar(rf"{lark.anything_through(marker)} /\n{{0,2}}/ @answer")

    def _check(self, key: str, text: str, frame: str) -> Grammar:
        share = available_memory() // self._memory_shares // 2**20
        mib = min(max(share, _LEAST_MIB), limits.MAX_GRAMMAR_MIB)
        job = {
            "key": key,
            "text": text,
            "frame": frame,
            "vocab_size": self._vocab_size,
            "added_tokens": self._tokenizer.added_tokens,
            "seconds": limits.MAX_GRAMMAR_SECONDS,
            "bytes": mib * 2**20,
        }
        check = subprocess.run(
            [sys.executable, "-P", "-m", "treadle.text.grammar_check"],
            input=json.dumps(job).encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # a signal to the server's group starts a drain; this runs on
        )
        if check.returncode == -signal.SIGALRM:
            raise _Refusal(f"takes more than {limits.MAX_GRAMMAR_SECONDS} s to compile")
        if check.returncode < 0:
            raise _Refusal(f"is too large or too deeply nested to compile in {mib} MiB of memory")
        if not check.stdout:
            logger.error("Checking a grammar failed: %r", check.stderr[-2000:])
            raise RequestError("checking the grammar failed; see the server's log", status=500)
        verdict = json.loads(check.stdout)
        if "problem" in verdict:
            raise _Refusal(f"is not valid: {verdict['problem']}", verdict["part"])
        return Grammar(verdict["source"])


def _as_text(params: Fields, key: str) -> str:
    value = params.get(key)
    if isinstance(value, dict) and key in ("json_schema", "structural_tag"):
        try:
            params = Fields({key: json.dumps(value)}, {key: params.name(key)})
        except (TypeError, ValueError, RecursionError) as error:
            raise params.error(key, f"is not valid: {error}") from None
    text = params.string(key, "", limits.MAX_GRAMMAR_CHARS).removeprefix("\ufeff")
    if not text:
        raise params.error(key, "is empty")
    return text
