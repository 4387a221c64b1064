import random

from tests.scheduler.fake_runner import FakeRunner
from tests.scheduler.rig import request, text
from treadle.messages import Finish, FlushCache, Grammar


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


def test_a_step_that_is_bound_by_arithmetic_gets_no_draft(make_rig):
    rig = copy_rig(make_rig, free_tokens_per_step=6)
    rig.run(*(request(str(i), text(100), 20 + 10 * i) for i in range(8)))
    drafting = [step for step in rig.runner.steps if any(work.drafted for work in step)]
    assert max(map(len, drafting)) == 5
    assert max(map(len, rig.runner.steps)) == 8


def test_a_draft_without_its_grammars_masks_is_not_verified(make_rig):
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
    on_noise = [work.drafted for work in rig.work() if work.end < 600]
    assert 0 < sum(on_noise) < 1.3 * len(on_noise)  # one in six is right, which pays for one row
    assert sum(work.end >= 600 for work in rig.work()) < 40


def test_a_short_loop_is_drafted_past_the_end_of_the_context(make_rig):
    rig = make_rig(runner=FakeRunner(256, lambda ids: ids[-2]), speculative_algorithm="NGRAM")
    rig.run(request("a", [9, *[1, 2] * 20], 37))
    assert len(rig.runner.steps) == 5


def scripted_rig(make_rig, script, **flags):
    runner = FakeRunner(256, lambda token_ids: script[len(token_ids) - 10])
    return make_rig(runner=runner, speculative_algorithm="NGRAM", **flags)


def steps_of(rig, key, **fields):
    before = len(rig.runner.steps)
    rig.run(request(key, text(10), 80, **fields))
    return len(rig.runner.steps) - before


def test_a_finished_reply_drafts_only_for_its_own_salt_and_until_a_flush(make_rig):
    rig = scripted_rig(make_rig, text(80))
    assert steps_of(rig, "first", cache_salt="mine") == steps_of(rig, "other") == 80
    assert steps_of(rig, "again", cache_salt="mine") < 16
    rig.call(FlushCache())
    assert steps_of(rig, "flushed", cache_salt="mine") == 80
    rig = scripted_rig(make_rig, text(80), disable_radix_cache=True)
    assert steps_of(rig, "first") == steps_of(rig, "again") == 80


def test_a_prediction_drafts_from_the_first_token_and_again_after_an_edit(make_rig):
    script = text(80)
    rig = scripted_rig(make_rig, script)
    assert steps_of(rig, "a", prediction=[*script[:40], *text(5), *script[42:]]) < 19
    assert rig["a"].token_ids == script


def test_a_recurrent_model_drafts_and_still_saves_its_state_at_each_page(make_rig):
    runner, prompt = FakeRunner(256, copying, state_slots=8), text(100)
    rig = make_rig(runner=runner, speculative_algorithm="NGRAM")
    rig.run(request("a", prompt, 90))
    assert rig["a"].token_ids == prompt[:90] and len(runner.steps) < 24
    rig.run(request("next turn", prompt + prompt[:90], 1))
    assert rig["next turn"].cached_tokens == 176
