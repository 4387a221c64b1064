"""A request whose next mask is late waits alone."""

import random

import pytest

from tests.scheduler.fake_runner import FakeRunner
from tests.scheduler.rig import continuation, request, text
from treadle.messages import Cancel, Finish, Grammar, UpdateWeights

GRAMMAR, CHEAP = {"grammar": Grammar("slow")}, {"grammar": Grammar("cheap")}
RUNNERS = {
    "plain": {},
    "ahead": {"runs_ahead": True},
    "pipeline": {"max_steps_in_flight": 2},
    "hybrid": {"window": 8, "window_pages": 64, "state_slots": 16},
}


@pytest.fixture(params=RUNNERS)
def rig(request, make_rig):
    return make_rig(runner=FakeRunner(256, **RUNNERS[request.param]), max_running_requests=4)


def submit_slow(rig, count, new=5):
    keys = [f"slow {number}" for number in range(count)]
    rig.runner.slow_grammars.update(keys)
    rig.submit(*(request(key, text(20), new, GRAMMAR, stream=True) for key in keys))
    rig.turn(20)
    return keys


@pytest.mark.parametrize("count", [1, 4, 12])
def test_others_pass_it_even_if_it_has_every_slot(rig, count):
    slow = submit_slow(rig, count)
    rig.submit(request("plain", text(5), 9), request("cheap", text(5), 9, CHEAP))
    rig.turn(30)
    assert rig.has_ended("plain") and rig.has_ended("cheap")
    assert [len(rig[key].token_ids) for key in slow] == ([1] * 4 + [0] * 8)[:count]
    load = rig.load()
    assert load.running_requests + load.queued_requests == count
    assert bool(load.retractions) == (count >= 4)
    rig.runner.masks_done.update(slow)
    rig.run()
    for key in slow:
        assert rig[key].token_ids == continuation(rig.requests[key].input_ids, 5)


def test_a_mask_that_misses_a_few_steps_costs_no_slot(rig):
    keys = [str(number) for number in range(4)]
    rig.runner.slow_grammars.update(keys)
    rig.submit(*(request(key, text(20), 5, GRAMMAR) for key in keys), request("plain", text(5)))
    for _ in range(10):
        rig.runner.masks_done.clear()
        rig.turn(4)
        rig.runner.masks_done.update(keys)
        rig.turn()
    rig.run()
    assert not rig.load().retractions


@pytest.mark.parametrize(("ends_at", "reason"), [(21, "stop"), (None, "length")])
def test_the_last_token_waits_to_learn_why_it_is_the_last(rig, ends_at, reason):
    rig.runner.grammar_ends_at["slow 0"] = ends_at
    [key] = submit_slow(rig, 1, new=1)
    assert not rig.has_ended(key)
    rig.runner.masks_done.add(key)
    rig.run()
    assert (len(rig[key].token_ids), rig[key].finish) == (1, Finish(reason))


def test_it_can_be_cancelled_running_preempted_or_set_aside(rig):
    slow = submit_slow(rig, 6)
    rig.submit(request("plain", text(5)))
    rig.turn()
    rig.send(Cancel(slow[::-1]))
    rig.run()
    assert not rig.runner.known


def test_a_weight_update_waits_for_those_that_gave_up_their_slots(rig):
    slow = submit_slow(rig, 4)
    rig.submit(request("plain", text(5), 99))
    rig.turn(3)
    rig.send(Cancel([s.request.key for s in rig.scheduler._batcher.running]))
    assert rig.call(UpdateWeights(model_path="second")) is None
    rig.runner.masks_done.update(slow)
    rig.run()
    assert {work.weights for work in rig.work()} == {"first"} and rig.runner.weights == "second"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", RUNNERS)
def test_replies_are_the_same_whenever_masks_come_and_however_few_the_pages(make_rig, kind, seed):
    choose = random.Random(seed)
    rig = make_rig(8, runner=FakeRunner(8, **RUNNERS[kind]), max_running_requests=4)
    keys = [str(number) for number in range(16)]
    for key in keys:
        sampling = choose.choice([GRAMMAR, CHEAP, None])
        rig.runner.slow_grammars.update([key] if sampling else [])
        rig.submit(request(key, text(choose.randint(1, 40)), 30, sampling))
    for _ in range(400):
        rig.runner.masks_done = set(choose.sample(keys, 2))
        rig.turn()
    rig.runner.masks_done.update(keys)
    rig.run()
    for key in keys:
        assert rig[key].token_ids == continuation(rig.requests[key].input_ids, 30)
