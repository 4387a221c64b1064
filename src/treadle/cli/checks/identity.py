"""Whether a request gets the same bits alone, in a batch and from the prefix cache."""

from collections.abc import Iterator
from typing import Any

from treadle.cli.checks.finding import NO_ROOM, Finding, refused
from treadle.cli.checks.passage import PASSAGE
from treadle.errors import RequestError
from treadle.frontend.results import Result
from treadle.launch.engine import Engine

BATCH_SIZE = 4
_PROMPT_TOKENS, _NEW_TOKENS = 72, 16
_BATCH, _CACHE = "in a batch", "from the cache"


def check_identity(engine: Engine) -> Iterator[Finding]:
    args, ids = engine.server_args, engine.tokenize(PASSAGE)
    length = min(_PROMPT_TOKENS, engine.tokenizer_manager.context_length - _NEW_TOKENS)
    if length < BATCH_SIZE:
        yield from (Finding(check, "skipped", NO_ROOM) for check in (_BATCH, _CACHE))
        return
    prompt = ids[:length]
    # Of other lengths, so that the prompt's rows lie elsewhere in a step than they did alone.
    others = [ids[-(length * share // BATCH_SIZE) :] for share in range(1, BATCH_SIZE)]
    try:
        [alone] = _generate(engine, [prompt], "alone")
        [again] = _generate(engine, [prompt], "alone")
        batched = _generate(engine, [*others, prompt], "batch")[-1]
    except RequestError as error:
        yield from (refused(check, error) for check in (_BATCH, _CACHE))
        return
    is_promised = args.backend == "cpu"
    if (size := min(BATCH_SIZE, args.max_running_requests or BATCH_SIZE)) > 1:
        yield _compare(_BATCH, alone, batched, f"among {size} requests", is_promised)
    else:
        yield Finding(_BATCH, "skipped", "this engine runs one request at a time")
    if cached := again["meta_info"]["cached_tokens"]:
        yield _compare(_CACHE, alone, again, f"after {cached} cached tokens", is_promised)
    else:
        yield Finding(_CACHE, "skipped", "a repeated prompt was not served from the cache")


def _generate(engine: Engine, prompts: list[list[int]], salt: str) -> list[Result]:
    """The salt decides which earlier requests' KV they can find."""
    results: list[Result] = engine.generate(
        input_ids=prompts,
        sampling_params={"max_new_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True},
        return_logprob=True,
        top_logprobs_num=5,
        cache_salt=salt,
    )
    return results


def _compare(check: str, alone: Result, other: Result, how: str, is_promised: bool) -> Finding:
    pairs = zip(_steps(alone), _steps(other), strict=True)
    first = next((place for place, (a, b) in enumerate(pairs, 1) if a != b), None)
    if first is None:
        summary = f"{_NEW_TOKENS} tokens and their logprobs are bit-identical {how}"
    else:
        what = "logprobs" if alone["output_ids"] == other["output_ids"] else "logprobs and tokens"
        summary = f"{what} differ {how}, first at token {first}"
    figures = {"identical": first is None}
    if not is_promised:
        summary += "; the PyTorch back end does not promise the same bits"
        return Finding(check, "note", summary, figures=figures)
    return Finding(check, "failed" if first else "ok", summary, figures=figures)


def _steps(result: Result) -> Iterator[tuple[Any, Any]]:
    meta = result["meta_info"]
    return zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
