"""From what a caller sent to what the scheduler can trust."""

import difflib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from treadle import limits
from treadle.errors import RequestError
from treadle.frontend.constraints import GRAMMAR_KEYS
from treadle.frontend.fields import Fields, is_number_within, shown
from treadle.frontend.inputs import GenerateInput
from treadle.messages import LogprobOptions, Sampling, TextOptions, TokenizedRequest
from treadle.text.stops import compile_stop_regex

_GREEDY_BELOW = 1e-6
SAMPLING_KEYS = frozenset(
    (
        *("max_new_tokens", "min_new_tokens", "n", "sampling_seed", "seed", "logit_bias"),
        *("temperature", "top_k", "top_p", "min_p"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty"),
        *("stop", "stop_regex", "stop_token_ids", "ignore_eos", "no_stop_trim"),
        *("skip_special_tokens", "spaces_between_special_tokens"),
        *("stream_interval", "custom_params", "grammar_after", *GRAMMAR_KEYS),
    )
)


@dataclass(kw_only=True)
class Options:
    """All of a request but its prompt and its grammar, checked."""

    n: int
    sampling: Sampling
    logprobs: LogprobOptions | None
    text: TextOptions | None
    stream_interval: int
    rid: str | None
    priority: int
    cache_salt: str
    custom_params: dict[str, object]


def own_fields(request: GenerateInput) -> Fields:
    return Fields(vars(request), request.field_names)


def read_cache_salt(fields: Fields) -> str:
    """SGLang has two fields for it, and both count."""
    salts = [fields.string(key, "", limits.MAX_NAME_CHARS) for key in ("cache_salt", "extra_key")]
    return "\0".join(salts).rstrip("\0")


def prompt_key(request: GenerateInput) -> str:
    return "input_ids" if request.text is None else "text"


@dataclass(frozen=True, kw_only=True)
class Validator:
    """Each method raises a `RequestError` that names the field at fault."""

    vocab_size: int
    context_length: int
    eos_token_ids: Sequence[int]
    sampling_defaults: dict[str, Any]
    truncates: bool = False

    def check_prompt(self, request: GenerateInput) -> None:
        """Leave exactly one of `text` and `input_ids`, well-formed."""
        fields = own_fields(request)
        if (request.text is None) == (request.input_ids is None):
            raise fields.error("text", f"or {fields.name('input_ids')} is needed, but not both")
        request.text = fields.string("text", None)
        if request.input_ids is not None:
            length = len(request.input_ids) if isinstance(request.input_ids, list) else 0
            if length > self.context_length and not self.truncates:
                raise self.too_long(request, str(length))
            request.input_ids = fields.token_ids("input_ids", self.vocab_size)
        request.sampling_params = fields.mapping("sampling_params")

    def options(self, request: GenerateInput) -> Options:
        fields = own_fields(request)
        given = {key: value for key, value in request.sampling_params.items() if value is not None}
        _refuse_unknown(given)
        params = Fields(self.sampling_defaults | given, request.field_names)
        return Options(
            n=params.integer("n", 1, 1, limits.MAX_N),
            sampling=self._sampling(params),
            logprobs=self._logprobs(fields),
            text=_text_options(params, request),
            stream_interval=params.integer("stream_interval", 1, 1),
            rid=fields.string("rid", None, limits.MAX_NAME_CHARS),
            priority=fields.integer("priority", 0, -(2**63), 2**63 - 1),
            cache_salt=fields.string("cache_salt", "", 2 * limits.MAX_NAME_CHARS + 1),
            custom_params=_custom_params(params),
        )

    def fit(self, request: GenerateInput, options: Options, input_ids: list[int]) -> list[int]:
        """Return the prompt if it fits, and settle the options that depend on its length."""
        fields, sampling = own_fields(request), options.sampling
        if (
            self.truncates
            and len(input_ids) + min(1, sampling.max_new_tokens) > self.context_length
        ):
            # Keep the first token, which may be BOS, and the end, which the reply continues.
            kept = self.context_length - min(sampling.max_new_tokens, self.context_length // 2)
            input_ids = input_ids[:1] + input_ids[len(input_ids) - kept + 1 :]
        prompt_tokens = len(input_ids)
        if prompt_tokens == 0:
            raise fields.error(prompt_key(request), "is empty")
        room = self.context_length - prompt_tokens
        if room < min(1, sampling.max_new_tokens):
            raise self.too_long(request, str(prompt_tokens))
        sampling.max_new_tokens = min(sampling.max_new_tokens, room)
        sampling.min_new_tokens = min(sampling.min_new_tokens, sampling.max_new_tokens)
        if options.logprobs:
            start = fields.integer("logprob_start_len", -1, -1, prompt_tokens)
            # The first position that is reported has no logprob, as in SGLang.
            if 0 <= start < prompt_tokens - 1:
                options.logprobs.prompt_start = start + 1
        return input_ids

    def too_long(self, request: GenerateInput, prompt_tokens: str) -> RequestError:
        return own_fields(request).error(
            prompt_key(request),
            f"is too long: it has {prompt_tokens} tokens, and this model's maximum context length "
            f"is {self.context_length} tokens, the reply included",
            code="context_length_exceeded",
        )

    def _sampling(self, params: Fields) -> Sampling:
        max_new_tokens = params.integer("max_new_tokens", None, 0)
        temperature = params.number("temperature", 1.0, 0, 1e6)
        top_k = params.integer("top_k", 0, -1)
        stop_ids = params.token_ids("stop_token_ids", self.vocab_size, limits.MAX_STOP_TOKEN_IDS)
        if not params.boolean("ignore_eos"):
            stop_ids += self.eos_token_ids
        return Sampling(
            max_new_tokens=self.context_length if max_new_tokens is None else max_new_tokens,
            min_new_tokens=params.integer("min_new_tokens", 0, 0, max_new_tokens),
            seed=_seed(params),
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=params.number("top_p", 1.0, 0, 1, above_low=True),
            min_p=params.number("min_p", 0.0, 0, 1),
            frequency_penalty=params.number("frequency_penalty", 0.0, -2, 2),
            presence_penalty=params.number("presence_penalty", 0.0, -2, 2),
            repetition_penalty=params.number("repetition_penalty", 1.0, 0.001, 1000),
            logit_bias=self._logit_bias(params),
            stop_token_ids=list(dict.fromkeys(stop_ids)),
        )

    def _logit_bias(self, params: Fields) -> dict[int, float]:
        biases = {}
        for key, bias in params.mapping("logit_bias").items():
            digits = str(key).strip()
            if not (digits.isdecimal() and len(digits) < 10 and int(digits) < self.vocab_size):
                raise params.bad_token_id("logit_bias", key, self.vocab_size)
            if not is_number_within(bias, -1e30, 1e30):
                raise params.error("logit_bias", f"must hold finite numbers, not {shown(bias)}")
            biases[int(digits)] = float(bias)
        return biases

    def _logprobs(self, fields: Fields) -> LogprobOptions | None:
        top = fields.integer("top_logprobs_num", 0, 0, limits.MAX_TOP_LOGPROBS)
        ids = fields.token_ids("token_ids_logprob", self.vocab_size, limits.MAX_LOGPROB_TOKEN_IDS)
        if fields.boolean("return_logprob"):
            return LogprobOptions(top=min(top, self.vocab_size), token_ids=ids)
        if top or ids:
            key = "top_logprobs_num" if top else "token_ids_logprob"
            raise fields.error(key, f"needs {fields.name('return_logprob')} to be true")
        return None


class BatchSize:
    """Adds up a call's sequences. `n` and shared settings multiply what a small body asks for."""

    def __init__(self) -> None:
        self._sequences = self._bytes = self._prompt_logprobs = 0

    def add(self, request: GenerateInput, tokenized: TokenizedRequest, n: int) -> None:
        fields, key, logprobs = own_fields(request), prompt_key(request), tokenized.logprobs
        self._sequences += n
        self._bytes += n * len(msgspec.msgpack.encode(tokenized))
        if logprobs and logprobs.prompt_start:
            positions = len(tokenized.input_ids) - logprobs.prompt_start
            self._prompt_logprobs += n * positions * (1 + logprobs.top + len(logprobs.token_ids))
        for total, limit, what in (
            (self._sequences, limits.MAX_SEQUENCES, "replies (prompts times n)"),
            (self._bytes, limits.MAX_BATCH_BYTES, "bytes of token ids and settings"),
            (self._prompt_logprobs, limits.MAX_PROMPT_LOGPROBS, "prompt logprobs"),
        ):
            if total > limit:
                raise fields.error(key, f"comes to more than {limit} {what}; split the request")


def _refuse_unknown(params: dict[str, Any]) -> None:
    for key in params.keys() - SAMPLING_KEYS:
        near = difflib.get_close_matches(str(key)[:64], SAMPLING_KEYS, n=1)
        hint = f"; did you mean {near[0]}?" if near else ""
        message = f"sampling_params has no field {shown(key)}{hint}"
        raise RequestError(message, param="sampling_params")


def _seed(params: Fields) -> int:
    key = "seed" if params.get("sampling_seed") is None else "sampling_seed"
    seed = params.integer(key, None, -(2**63), 2**64 - 1)
    return random.SystemRandom().getrandbits(64) if seed is None else seed % 2**64


def _text_options(params: Fields, request: GenerateInput) -> TextOptions | None:
    params.boolean("spaces_between_special_tokens")  # tokenizer.json never adds any
    options = TextOptions(
        stop=params.strings("stop", limits.MAX_STOPS, limits.MAX_STOP_CHARS),
        stop_regex=params.strings("stop_regex", limits.MAX_STOP_REGEXES, limits.MAX_STOP_CHARS),
        no_stop_trim=params.boolean("no_stop_trim"),
        skip_special_tokens=params.boolean("skip_special_tokens", True),
        continues_prompt=not request.is_chat,
    )
    for pattern in options.stop_regex:
        try:
            compile_stop_regex(pattern)
        except ValueError as error:
            raise params.error("stop_regex", f"{shown(pattern)} is not valid: {error}") from None
    return options if request.return_text or options.stop or options.stop_regex else None


def _custom_params(params: Fields) -> dict[str, object]:
    """Make the trip to the scheduler here, where a value that cannot make it harms nobody."""
    values = params.mapping("custom_params")
    if not values:
        return {}
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(values), type=dict[str, object])
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise params.error("custom_params", f"must hold plain data: {error}") from None
