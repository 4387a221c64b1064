"""With the real kernels, how a request is scheduled changes no bit of its tokens or logprobs."""

import random
from functools import partial
from itertools import cycle

import pytest

from tests.scheduler.rig import Recording, Rig, request
from treadle.messages import LogprobOptions
from treadle.runner.model_runner import ModelRunner
from treadle.scheduler.lookup import LookupDrafter

PAGES = 128
NEW = 30
_random = random.Random(0)
# The bias keeps the output among a few tokens, so that it repeats itself enough to be drafted.
FEW = [260, 282, 288]
# Attention works in blocks of 128. This fills two, and the reply crosses into a third.
PROMPT = [_random.randrange(200, 9000) for _ in range(220)] + _random.choices(FEW, k=25)
BIAS = dict.fromkeys(FEW, 15.0)
SAMPLINGS = {
    "greedy": {"logit_bias": BIAS},
    "seeded": {
        "logit_bias": BIAS,
        "seed": 7,
        "temperature": 1.3,
        "top_k": 40,
        "top_p": 0.99,
        "frequency_penalty": 0.1,
        "repetition_penalty": 1.05,
    },
}


def subject(key, prompt_start=1, **fields):
    logprobs = LogprobOptions(top=3, token_ids=[5], prompt_start=prompt_start)
    return request(key, PROMPT, NEW, SAMPLINGS[key], logprobs=logprobs, **fields)


def run_alone(runner):
    """The reference, with the whole prompt in one step."""
    rig = Rig(PAGES, Recording(runner), disable_radix_cache=True, chunked_prefill_size=1024)
    for key in SAMPLINGS:
        rig.run(subject(key))
    rig.close()
    assert [len(step) for step in rig.runner.steps] == [1] * 2 * NEW
    return rig.replies


class Model:
    def __init__(self, path, quantization):
        self.load = partial(
            ModelRunner,
            model_path=str(path),
            revision=None,
            quantization=quantization,
            num_pages=PAGES,
        )
        self.runner = self.load(threads=2)
        self.alone = run_alone(self.runner)

    def assert_same(self, replies, prompt_start=1):
        for key, expected in self.alone.items():
            assert replies[key].token_ids == expected.token_ids
            assert replies[key].logprobs == expected.logprobs
            assert replies[key].prompt_logprobs == expected.prompt_logprobs[prompt_start - 1 :]


@pytest.fixture(
    scope="module",
    params=[(size, bits) for size in ("tiny", "real") for bits in (None, "int8", "int4")],
    ids=lambda param: f"{param[0]}-{param[1] or '16-bit'}",
)
def model(request):
    size, quantization = request.param
    return Model(request.getfixturevalue(f"{size}_model"), quantization)


def test_alone(model):
    greedy, seeded = model.alone.values()
    assert greedy.token_ids != seeded.token_ids
    assert (len(seeded.logprobs), len(seeded.prompt_logprobs)) == (NEW, len(PROMPT) - 1)
    assert len({entry.logprob for entry in seeded.logprobs}) > NEW // 2


def test_batched(model, make_rig):
    rig, rng = make_rig(PAGES, Recording(model.runner), max_running_requests=50), random.Random(1)
    others = [
        request(str(i), [rng.randrange(9000) for _ in range(rng.randint(1, 6))], rng.randint(1, 4))
        for i in range(48)
    ]
    rig.submit(*others[:20], subject("greedy"), *others[20:40], subject("seeded"))
    for other in others[40:]:
        rig.turn(3)
        rig.submit(other)
    rig.run()
    assert max(map(len, rig.runner.steps)) > 30
    model.assert_same(rig.replies)


@pytest.mark.parametrize("size", [1, 13, 131])
def test_chunked(model, make_rig, size):
    rig = make_rig(PAGES, Recording(model.runner), chunked_prefill_size=size)
    rig.run(*map(subject, SAMPLINGS))
    assert max(work.end - work.start for work in rig.work()) == size
    model.assert_same(rig.replies)


def test_cached(model, make_rig):
    rig = make_rig(PAGES, Recording(model.runner))
    rig.run(request("warm", PROMPT[:150] + FEW, 1))
    rig.run(*(subject(key, prompt_start=156) for key in SAMPLINGS))
    assert [rig[key].cached_tokens for key in SAMPLINGS] == [144, 144]
    model.assert_same(rig.replies, prompt_start=156)


@pytest.mark.parametrize("victim", SAMPLINGS)
def test_preempted(model, make_rig, victim):
    # Without the cache, what was decoded token by token is computed again as one prompt.
    rig = make_rig(34, Recording(model.runner), disable_radix_cache=victim == "seeded")
    rig.run(*(subject(key, cache_salt=key, priority=int(key != victim)) for key in SAMPLINGS))
    assert rig[victim].stats.retractions
    assert rig.computed(victim) > len(PROMPT) + NEW
    model.assert_same(rig.replies)


def test_speculation(model, make_rig):
    rig = make_rig(PAGES, Recording(model.runner), speculative_algorithm="NGRAM")
    rig.run(*map(subject, SAMPLINGS))
    assert any(work.drafted for work in rig.work())
    model.assert_same(rig.replies)


def test_drafts_that_go_wrong_at_each_place(model, make_rig, monkeypatch):
    rig = make_rig(PAGES, Recording(model.runner), speculative_algorithm="NGRAM")
    for key, expected in model.alone.items():
        truth, wrong_at = PROMPT + expected.token_ids, cycle([0, 1, 4, None])

        def improve(_, drafts, truth=truth, wrong_at=wrong_at):
            [draft], wrong = drafts, next(wrong_at)
            for index, token in enumerate(truth[len(draft.known) :][: draft.limit]):
                draft.add(token + (index == wrong), object(), 1.0)

        monkeypatch.setattr(LookupDrafter, "improve", improve)
        rig.run(subject(key))
        assert 10 < rig[key].stats.accepted_tokens < rig[key].stats.drafted_tokens
    model.assert_same(rig.replies)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_another_number_of_threads(model, threads):
    runner = model.load(threads=threads)
    assert (runner.describe()["threads"], model.runner.describe()["threads"]) == (threads, 2)
    model.assert_same(run_alone(runner))
