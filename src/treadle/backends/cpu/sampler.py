"""The native sampler."""

from collections.abc import Sequence

from treadle.backends.cpu import _native
from treadle.backends.execution import Draw
from treadle.messages import TokenizedRequest, TokenLogprob

_SMALLEST_PENALTY = 1e-30  # anything less would round to a zero divisor


def sampling_rules(request: TokenizedRequest) -> _native.SamplingRules:
    sampling, rules = request.sampling, _native.SamplingRules()
    rules.seed = sampling.seed
    rules.temperature = sampling.temperature
    rules.top_k = min(sampling.top_k, 2**31 - 1)
    rules.top_p = sampling.top_p
    rules.min_p = sampling.min_p
    rules.frequency_penalty = sampling.frequency_penalty
    rules.presence_penalty = sampling.presence_penalty
    rules.repetition_penalty = max(sampling.repetition_penalty, _SMALLEST_PENALTY)
    rules.logit_bias = list(sampling.logit_bias.items())
    rules.prompt_length = len(request.input_ids)
    rules.min_new_tokens = sampling.min_new_tokens
    rules.stop_token_ids = sampling.stop_token_ids
    if request.logprobs:
        rules.logprobs = True
        rules.top_logprobs = request.logprobs.top
        rules.requested_logprobs = request.logprobs.token_ids
    return rules


def sample(cpu: _native.Cpu, logits: _native.Buffer, draws: Sequence[Draw]) -> list[TokenLogprob]:
    return [
        TokenLogprob(drawn.token_id, drawn.logprob, drawn.top, drawn.requested)
        for drawn in _native.sample(cpu, logits, draws)
    ]
