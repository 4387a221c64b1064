import random

from tests.scheduler.fake_runner import FakeRunner
from tests.scheduler.rig import request, text
from treadle.messages import Finish, Grammar
from treadle.scheduler.ngram import NgramDrafter


def copying(token_ids):
    return token_ids[-100]


def copy_rig(make_rig, **runner):
    return make_rig(runner=FakeRunner(256, copying, **runner), speculative_algorithm="NGRAM")


def test_copying_takes_few_steps(make_rig):
    rig, prompt = copy_rig(make_rig), text(100)
    rig.run(request("a", prompt, 90))
    assert rig["a"].token_ids == prompt[:90]
    assert len(rig.runner.steps) <= 14
    assert max(work.drafted for work in rig.work()) == rig.args.speculative_num_draft_tokens
    assert rig["a"].stats.accepted_tokens == rig["a"].stats.drafted_tokens > 70
    assert rig.load().spec_accept_length > 6


def test_a_stop_token_inside_a_draft_ends_the_request_there(make_rig):
    rig, prompt = copy_rig(make_rig), text(100)
    rig.run(request("a", prompt, 90, {"stop_token_ids": [prompt[30]]}))
    assert (rig["a"].token_ids, rig["a"].finish) == (prompt[:31], Finish("stop", prompt[30]))
    assert rig.work()[-1].end + rig.work()[-1].drafted > 131


def test_drafts_only_fill_what_the_step_has_to_spare(make_rig):
    rig = copy_rig(make_rig, free_tokens_per_step=6)
    rig.run(*(request(str(i), text(100), 20 + 10 * i) for i in range(8)))
    drafting = [step for step in rig.runner.steps if any(work.drafted for work in step)]
    assert max(sum(w.end - w.start + w.drafted for w in step) for step in drafting) == 6
    assert max(map(len, rig.runner.steps)) == 8


def test_a_request_with_a_grammar_takes_no_draft(make_rig):
    rig = copy_rig(make_rig)
    rig.run(request("a", text(100), 30, {"grammar": Grammar("any")}))
    assert len(rig.runner.steps) == 30


def test_drafts_back_off_on_noise_and_return_when_copying_starts(make_rig):
    rng = random.Random(0)
    noise = [rng.randrange(6) for _ in range(600)]  # nearly every pair has been seen before
    script = noise + noise[100:300]
    runner = FakeRunner(256, lambda token_ids: script[len(token_ids)])
    rig = make_rig(runner=runner, speculative_algorithm="NGRAM")
    rig.run(request("a", script[:200], 600))
    assert rig["a"].token_ids == script[200:]
    assert 0 < sum(work.drafted for work in rig.work() if work.end < 600) < 40
    assert sum(work.end >= 600 for work in rig.work()) < 40


def test_a_short_loop_is_drafted_past_the_end_of_the_context():
    assert NgramDrafter([9, *[1, 2] * 6]).draft(5) == [1, 2, 1, 2, 1]
    assert NgramDrafter([1]).draft(5) == []
