"""Whether the model predicts plain English as a working one does."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from treadle.chat.conversation import Chat, Message
from treadle.cli.checks.finding import NO_ROOM, Finding, Verdict, refused
from treadle.cli.checks.passage import OPENING, PASSAGE
from treadle.errors import RequestError
from treadle.launch.engine import Engine

# Bits per byte up to which a figure is ok, and above which it fails. docs/cli.md has the evidence.
_PASSAGE_LIMITS = 1.0, 1.3
_RECALL_LIMITS = 0.3, 0.6
_MIN_BYTES = 250  # a figure over less says too little
# A large model with wrong positions may still predict prose well, but it cannot copy from afar.
_TEXT = f"{PASSAGE}\n\n{OPENING}"
_REQUEST = "Write a short piece about an island ferry. End it by repeating its first paragraph."


class _Token(NamedTuple):
    start: int  # in the bytes of `_TEXT`
    size: int
    logprob: float


def check_perplexity(engine: Engine) -> Iterator[Finding]:
    """The better form counts: a base model knows no chat, and some chat models nothing else."""
    try:
        forms = {"as text": _score(engine, engine.tokenize(_TEXT))}
        if engine.template_manager.has_template:
            forms["as a reply"] = _score(engine, _as_reply(engine))
    except RequestError as error:
        yield from (refused(check, error) for check in ("perplexity", "recall"))
        return
    yield _judge("perplexity", forms, range(len(PASSAGE)), _PASSAGE_LIMITS)
    yield _judge("recall", forms, range(len(_TEXT) - len(OPENING), len(_TEXT)), _RECALL_LIMITS)


def _as_reply(engine: Engine) -> list[int]:
    """Empty if the template cannot continue a reply. The chat check tells if it is broken."""
    messages = [Message("user", _REQUEST), Message("assistant", _TEXT)]
    chat, templates = Chat(messages=messages, continue_final_message=True), engine.template_manager
    chat.hint_effort("none")
    try:
        prompt = templates.render(chat)
    except RequestError:
        return []
    return templates.encode(prompt) if prompt.text.endswith(_TEXT) else []


def _score(engine: Engine, ids: list[int]) -> list[_Token]:
    """The tokens of `_TEXT`, which ends `ids`, as far as the context holds them."""
    manager = engine.tokenizer_manager
    if ids and ids[-1] in manager.tokenizer.added_tokens.values():  # the tokenizer appends EOS
        ids = ids[:-1]
    if len(fitting := ids[: manager.context_length - 1]) < 2:
        return []
    result = engine.generate(
        input_ids=fitting,
        sampling_params={"max_new_tokens": 1, "temperature": 0},
        return_logprob=True,
        logprob_start_len=0,
    )
    entries = result["meta_info"]["input_token_logprobs"]
    sizes = [len(manager.tokenizer.token_bytes(token_id)) for token_id in ids]
    tokens, start = [], len(_TEXT) - sum(sizes)
    for (logprob, *_), size in zip(entries, sizes, strict=False):
        if start > 0:  # nothing predicts the first word
            tokens.append(_Token(start, size, math.nan if logprob is None else logprob))
        start += size
    return tokens


def _judge(
    check: str, forms: dict[str, list[_Token]], span: range, limits: tuple[float, float]
) -> Finding:
    figures = {}
    for form, scored in forms.items():
        tokens = [token for token in scored if token.start in span]
        nats, size = -sum(it.logprob for it in tokens), sum(it.size for it in tokens)
        if not math.isfinite(nats):
            return Finding(check, "failed", "the model's logprobs are not finite numbers")
        if size >= _MIN_BYTES:
            figures[form] = {
                "bits_per_byte": nats / math.log(2) / size,
                "perplexity": math.exp(min(nats / len(tokens), 700)),  # more would overflow
                "tokens": len(tokens),
            }
    if not figures:
        return Finding(check, "skipped", NO_ROOM)
    summary = ", ".join(
        f"{round(it['perplexity'], 1):,g} ({it['bits_per_byte']:.2f} bits/byte) {form}"
        for form, it in figures.items()
    )
    best = min(it["bits_per_byte"] for it in figures.values())
    verdict: Verdict = "ok"
    if best > limits[1]:
        verdict, summary = "failed", f"{summary}; over {limits[1]} means a misread or damaged model"
    elif best > limits[0]:
        verdict, summary = "note", f"{summary}; over {limits[0]} is weak for a model of English"
    keyed = {form.split()[-1]: it for form, it in figures.items()}
    return Finding(check, verdict, summary, figures=keyed)
