"""The short-lived process that translates and tries out one grammar: JSON in, JSON out.

A grammar can overflow llguidance's stack, fill memory or take minutes, and only a process can be
ended. This one has less stack and memory than the one for masks, so what passes here is safe there.
"""

import json
import os
import re
import signal
import sys
import threading
from itertools import dropwhile
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from treadle.grammar.matcher import Matcher, Vocabulary
from treadle.grammar.translate import translate, translate_frame
from treadle.messages import Grammar
from treadle.system import limit_growth, prefer_as_oom_victim

_STACK_BYTES = 2 * 2**20


class _StandInTokenizer:
    """Single bytes, and the model's added tokens under their ids. The real one loads slowly."""

    bos_token_id = None

    def __init__(self, vocab_size: int, added_tokens: dict[str, int]) -> None:
        self.tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        for text, token_id in added_tokens.items():
            if token_id < vocab_size:
                self.tokens[token_id] = text.encode()
                self.special_token_ids.append(token_id)
        self._first_byte = vocab_size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def check(job: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Grammar`, or a `problem` and the `part` that has it."""
    added = job["added_tokens"]
    stand_in = TokenizerWrapper(_StandInTokenizer(job["vocab_size"], added))
    vocabulary = Vocabulary(LLTokenizer(stand_in, slices=[]), added, frozenset())
    grammars: list[dict[str, Any]] = []
    part, quoted = "answer", []
    try:
        if job["kind"]:
            grammars = [translate(job["kind"], job["text"], added) | {"name": "answer"}]
            source, matcher = _compiled(grammars, vocabulary)
            # A schema's descriptions, which are not its text, are gone once it is translated.
            text = source if job["kind"] == "json_schema" else job["text"] + source
            quoted = _quoted_token_ids(text, vocabulary)
        if job["frame"]:
            part = "frame"
            source, matcher = _compiled([translate_frame(job["frame"]), *grammars], vocabulary)
    except (ValueError, RecursionError) as error:
        is_lark = part == "answer" and job["kind"] == "lark"
        return {"part": part, "problem": f"is not valid: {_reason(error, is_lark)}"}
    prefill = _without_lead_in(job["prefill"], matcher.copy()) if job["prefill"] else ""
    if (fitting := matcher.consume_text(prefill)) < len(prefill):
        before, rest = prefill[:fitting][-20:], prefill[fitting:][:20]
        return {"part": "prefill", "problem": f"{rest!r} cannot follow {before!r}"}
    return {"source": source, "prefill": prefill, "quoted_token_ids": quoted}


def _compiled(grammars: list[dict[str, Any]], vocabulary: Vocabulary) -> tuple[str, Matcher]:
    source = json.dumps({"grammars": grammars}, ensure_ascii=False)
    matcher = Matcher(vocabulary, Grammar(source))
    matcher.mask()
    if matcher.error:
        raise ValueError(matcher.error)
    return source, matcher


def _reason(error: Exception, is_lark: bool) -> str:
    """Without the places and lines of a Lark grammar that the client has never seen."""
    reason = str(error)
    if not is_lark:
        reason = re.sub(r"(?s)at \d+\(\d+\): |\n *\d+ \| .*", "", reason)
    return " ".join(reason.split())[:400]


def _quoted_token_ids(text: str, vocabulary: Vocabulary) -> list[int]:
    unescaped = text.replace("\\", "").encode(errors="ignore")
    return sorted({vocabulary.ids[found] for found in vocabulary.finder.findall(unescaped)})


def _without_lead_in(prefill: str, matcher: Matcher) -> str:
    """From the first line or brace that the grammar can begin with, as after "Here it is:"."""
    pieces = re.split(r"(?<=\n)|(?=\{)", prefill)
    return "".join(dropwhile(lambda piece: not matcher.consume_text(piece), pieces))


def _report(job: dict[str, Any]) -> None:
    try:
        json.dump(check(job), sys.stdout)
    except MemoryError:
        os.abort()  # as llguidance does


def main() -> None:
    job = json.load(sys.stdin)
    signal.alarm(job["seconds"])  # it ends even if its parent is gone
    os.nice(5)
    prefer_as_oom_victim()
    limit_growth(job["bytes"])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report, args=[job]).start()


if __name__ == "__main__":
    main()
