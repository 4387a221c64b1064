"""From what a caller sent to what the scheduler can trust."""

import difflib
import random
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import msgspec

from treadle import limits
from treadle.errors import RequestError
from treadle.frontend.fields import (
    bad_token_id,
    field_error,
    fields_of,
    integer_within,
    parse,
    read,
    shown,
    token_ids,
)
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.sampling_params import MAX_BIAS, SamplingParams
from treadle.messages import LogprobOptions, Sampling, TextOptions, TokenizedRequest
from treadle.text.stops import compile_stop_regex

_GREEDY_BELOW = 1e-6
_DEFAULTS = vars(GenerateInput())
_INPUT_TYPES = {field.name: field.type for field in fields(GenerateInput)}


def read_sampling_params(values: Mapping[str, Any], names: Mapping[str, str]) -> SamplingParams:
    """All the checks that need no model."""
    if values.get("sampling_seed") is not None:
        values = {**values, "seed": None}  # it is not used, so it may hold anything
    unknown: list[str] = []
    params = parse(SamplingParams, values, names=names, ignored=unknown)
    for key in unknown:
        near = difflib.get_close_matches(str(key)[:64], fields_of(SamplingParams).shapes, n=1)
        hint = f"; did you mean {near[0]}?" if near else ""
        raise field_error("sampling_params", f"has no field {shown(key)}{hint}")
    if "min_new_tokens" in values:
        name, most = names.get("min_new_tokens", "min_new_tokens"), params.max_new_tokens
        params.min_new_tokens = integer_within(params.min_new_tokens, name, 0, most)
    return params


def prompt_key(request: GenerateInput) -> str:
    return "input_ids" if request.text is None else "text"


@dataclass(frozen=True, kw_only=True)
class Validator:
    """The checks that need the model. Each raises a `RequestError` that names the field."""

    vocab_size: int
    context_length: int
    eos_token_ids: Sequence[int]
    sampling_defaults: dict[str, Any]
    truncates: bool = False

    def check_input(self, request: GenerateInput) -> None:
        """Leave each field of its declared type, and exactly one of `text` and `input_ids`."""
        if (request.text is None) == (request.input_ids is None):
            raise request.error(
                "text", f"or {request.name_of('input_ids')} is needed, but not both"
            )
        for key, default in _DEFAULTS.items():
            if (value := getattr(request, key)) is None and default is not None:
                setattr(request, key, copy(default))
            elif value is not default:
                setattr(request, key, read(_INPUT_TYPES[key], value, request.name_of(key)))
        if (ids := request.input_ids) is not None:
            if len(ids) > self.context_length and not self.truncates:
                raise self.too_long(request, str(len(ids)))
            request.input_ids = token_ids(ids, request.name_of("input_ids"), self.vocab_size)

    def sampling_params(self, request: GenerateInput) -> SamplingParams:
        given = {key: value for key, value in request.sampling_params.items() if value is not None}
        return read_sampling_params(self.sampling_defaults | given, request.field_names)

    def to_request(self, request: GenerateInput, params: SamplingParams) -> TokenizedRequest:
        """What its `n` sequences share, but for the prompt and the grammar."""
        return TokenizedRequest(
            key="",
            rid="",
            reply_to="",
            input_ids=[],
            sampling=self._sampling(params),
            logprobs=self._logprobs(request),
            text=_text_options(params, request),
            stream=request.stream,
            priority=request.priority,
            cache_salt=request.cache_salt,
            custom_params=_custom_params(params.custom_params),
        )

    def set_prompt(
        self, request: GenerateInput, tokenized: TokenizedRequest, input_ids: list[int]
    ) -> None:
        """Set the prompt if it fits, and settle the options that depend on its length."""
        sampling = tokenized.sampling
        if (
            self.truncates
            and len(input_ids) + min(1, sampling.max_new_tokens) > self.context_length
        ):
            # Keep the first token, which may be BOS, and the end, which the reply continues.
            kept = self.context_length - min(sampling.max_new_tokens, self.context_length // 2)
            input_ids = input_ids[:1] + input_ids[len(input_ids) - kept + 1 :]
        prompt_tokens = len(input_ids)
        if prompt_tokens == 0:
            raise request.error(prompt_key(request), "is empty")
        room = self.context_length - prompt_tokens
        if room < min(1, sampling.max_new_tokens):
            raise self.too_long(request, str(prompt_tokens))
        sampling.max_new_tokens = min(sampling.max_new_tokens, room)
        sampling.min_new_tokens = min(sampling.min_new_tokens, sampling.max_new_tokens)
        if tokenized.logprobs:
            start = integer_within(
                request.logprob_start_len, "logprob_start_len", -1, prompt_tokens
            )
            # The first position that is reported has no logprob, as in SGLang.
            if 0 <= start < prompt_tokens - 1:
                tokenized.logprobs.prompt_start = start + 1
        tokenized.input_ids = input_ids

    def too_long(self, request: GenerateInput, prompt_tokens: str) -> RequestError:
        return request.error(
            prompt_key(request),
            f"is too long: it has {prompt_tokens} tokens, and this model's maximum context length "
            f"is {self.context_length} tokens, the reply included",
            code="context_length_exceeded",
        )

    def _sampling(self, params: SamplingParams) -> Sampling:
        stop_ids = token_ids(params.stop_token_ids, "stop_token_ids", self.vocab_size)
        if not params.ignore_eos:
            stop_ids += self.eos_token_ids
        most = params.max_new_tokens
        seed = params.seed if params.sampling_seed is None else params.sampling_seed
        return Sampling(
            max_new_tokens=self.context_length if most is None else most,
            min_new_tokens=params.min_new_tokens,
            seed=random.SystemRandom().getrandbits(64) if seed is None else seed % 2**64,
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            top_k=params.top_k if 0 < params.top_k < self.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=self._logit_bias(params),
            stop_token_ids=list(dict.fromkeys(stop_ids)),
        )

    def _logit_bias(self, params: SamplingParams) -> dict[int, float]:
        biases = {}
        for key, bias in params.logit_bias.items():
            digits = str(key).strip()
            if not (digits.isdecimal() and len(digits) < 10 and int(digits) < self.vocab_size):
                raise bad_token_id("logit_bias", key, self.vocab_size)
            is_number = isinstance(bias, Real) and not isinstance(bias, bool)
            if not (is_number and -MAX_BIAS <= bias <= MAX_BIAS):
                raise field_error("logit_bias", f"must hold finite numbers, not {shown(bias)}")
            biases[int(digits)] = float(bias)
        return biases

    def _logprobs(self, request: GenerateInput) -> LogprobOptions | None:
        top, name = request.top_logprobs_num, request.name_of("token_ids_logprob")
        ids = token_ids(request.token_ids_logprob or [], name, self.vocab_size)
        if request.return_logprob:
            return LogprobOptions(top=min(top, self.vocab_size), token_ids=ids)
        if top or ids:
            key = "top_logprobs_num" if top else "token_ids_logprob"
            raise request.error(key, f"needs {request.name_of('return_logprob')} to be true")
        return None


class BatchSize:
    """Adds up a call's sequences. `n` and shared settings multiply what a small body asks for."""

    def __init__(self) -> None:
        self._sequences = self._bytes = self._prompt_logprobs = 0

    def add(self, request: GenerateInput, tokenized: TokenizedRequest, n: int) -> None:
        key, logprobs = prompt_key(request), tokenized.logprobs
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
                raise request.error(key, f"comes to more than {limit} {what}; split the request")


def _text_options(params: SamplingParams, request: GenerateInput) -> TextOptions | None:
    options = TextOptions(
        stop=[stop for stop in params.stop if stop],
        stop_regex=[pattern for pattern in params.stop_regex if pattern],
        no_stop_trim=params.no_stop_trim,
        skip_special_tokens=params.skip_special_tokens,
        continues_prompt=not request.is_chat,
    )
    for pattern in options.stop_regex:
        try:
            compile_stop_regex(pattern)
        except ValueError as error:
            raise field_error("stop_regex", f"{shown(pattern)} is not valid: {error}") from None
    return options if request.return_text or options.stop or options.stop_regex else None


def _custom_params(values: dict[str, Any]) -> dict[str, object]:
    """Make the trip to the scheduler here, where a value that cannot make it harms nobody."""
    if not values:
        return {}
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(values), type=dict[str, object])
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise field_error("custom_params", f"must hold plain data: {error}") from None
