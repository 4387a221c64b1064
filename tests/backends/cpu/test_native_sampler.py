"""The native sampler, against the rules written out in numpy."""

import numpy as np
import pytest
from msgspec.structs import astuple

from treadle.backends.cpu import _native
from treadle.backends.cpu.kernels import choose_kernels
from treadle.backends.execution import Draw
from treadle.messages import LogprobOptions, Sampling, TokenizedRequest, TokenLogprob

CPU = _native.Cpu(choose_kernels(), 2)
LOGITS = np.random.default_rng(0).normal(0, 2, 1003).astype(np.float32)
BEST, SECOND, THIRD = np.argsort(-LOGITS)[:3].tolist()
PROMPT = [THIRD, 5]


def draw(logits=LOGITS, count=1, history=(), mask=b"", logprobs=None, **settings):
    request = TokenizedRequest(
        key="",
        rid="",
        reply_to="",
        input_ids=PROMPT,
        sampling=Sampling(max_new_tokens=count, **settings),
        logprobs=logprobs,
    )
    buffer, rules = _native.Buffer(count, len(logits)), _native.SamplingRules(request)
    np.asarray(buffer.floats()).reshape(count, -1)[:, : len(logits)] = logits
    draws = [Draw(rules, len(PROMPT) + i, history=list(history), mask=mask) for i in range(count)]
    return _native.sample(CPU, buffer, draws, TokenLogprob)


def tokens(**options):
    return [drawn.token_id for drawn in draw(**options)]


def distribution(temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp((LOGITS[order].astype(float) - LOGITS.max()) / temperature)
    weights[(np.cumsum(weights) - weights >= top_p * weights.sum()) | (weights < min_p)] = 0
    chances = np.zeros(len(LOGITS))
    chances[order] = weights / weights.sum()
    return chances


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.5},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(settings):
    count, expected = 6000, distribution(**settings)
    seen = np.bincount(tokens(count=count, seed=1, **settings), minlength=len(LOGITS))
    assert not seen[expected == 0].any()
    assert np.all(np.abs(seen - count * expected) <= 4.5 * np.sqrt(count * expected) + 2)


def test_the_seed_and_the_position_fix_the_noise():
    first = tokens(count=20, temperature=1.0, seed=2**64 - 1)
    assert first == tokens(count=20, temperature=1.0, seed=2**64 - 1)
    assert first != tokens(count=20, temperature=1.0, seed=0)
    assert len(set(first)) > 1


@pytest.mark.parametrize("settings", [{"temperature": 1e-42}, {"top_p": 1e-9}, {"min_p": 1.0}])
def test_extreme_settings_leave_the_best_token(settings):
    assert set(tokens(count=20, **{"temperature": 1.0} | settings)) == {BEST}


def test_only_the_repetition_penalty_counts_the_prompt():
    logits = np.zeros(1003, np.float32)
    logits[[THIRD, 7, 8]] = 4, 3, 2
    assert tokens(logits=logits, history=PROMPT, presence_penalty=2.0) == [THIRD]
    assert tokens(logits=logits, history=PROMPT, repetition_penalty=1.5) == [7]
    twice = [*PROMPT, THIRD, THIRD]
    assert tokens(logits=logits, history=twice, presence_penalty=0.6) == [THIRD]
    assert tokens(logits=logits, history=twice, frequency_penalty=0.6) == [7]


def test_a_mask_beats_a_bias_and_min_new_tokens():
    only_best = (1 << BEST).to_bytes(128, "little")
    assert tokens(logit_bias={9: 100.0}) == [9]
    assert tokens(logit_bias={9: 100.0}, mask=only_best) == [BEST]
    assert tokens(count=2, min_new_tokens=1, stop_token_ids=[BEST]) == [SECOND, BEST]
    assert tokens(min_new_tokens=1, stop_token_ids=[BEST], mask=only_best) == [BEST]
    assert tokens(mask=bytes(128)) == [-1]


def test_logprobs_are_the_models_own():
    exact = LOGITS - np.log(np.exp(LOGITS.astype(float)).sum())
    options = LogprobOptions(top=3, token_ids=[0, 9])
    [drawn] = draw(logit_bias={9: 100.0}, logprobs=options)
    token, logprob, top, requested = astuple(drawn)
    assert (token, logprob) == requested[1]
    assert [token for token, _ in top] == [BEST, SECOND, THIRD]
    assert all(value == pytest.approx(exact[token], abs=1e-5) for token, value in top + requested)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(bad):
    assert tokens(logits=np.append(LOGITS, np.float32(bad))) == [-1]


@pytest.mark.parametrize(
    "options",
    [
        {"history": [1003]},
        {"logit_bias": {-1: 1.0}},
        {"stop_token_ids": [1003]},
        {"mask": bytes(8)},
    ],
    ids=str,
)
def test_indices_are_checked(options):
    with pytest.raises(ValueError, match="vocabulary"):
        draw(**options)
