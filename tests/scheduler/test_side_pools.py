"""What window pages and state slots cost: steps, copies and memory."""

import pytest

from tests.scheduler.fake_runner import TURN_END, FakeRunner
from tests.scheduler.rig import continuation, request, text
from treadle.errors import EngineError


def ends(rig, key):
    return [work.end for work in rig.work(key)]


def test_a_prompt_is_cut_at_its_first_and_last_two_turn_ends(make_rig):
    rig = make_rig(runner=FakeRunner(256, state_slots=8), chunked_prefill_size=1000)
    turns = [token for _ in range(6) for token in [*text(99), TURN_END]]
    rig.run(request("a", turns + text(10), 1))
    assert ends(rig, "a") == [96, 384, 496, 592, 610]  # 384 is as far as a chunk may grow


def test_a_stop_token_of_the_request_ends_a_turn_too(make_rig):
    rig, prompt = make_rig(runner=FakeRunner(256, state_slots=8)), text(200)
    rig.run(request("a", prompt, 1, {"stop_token_ids": [prompt[70]]}))
    assert ends(rig, "a") == [64, 192, 200]


@pytest.mark.parametrize(
    ("pools", "flags", "length"),
    [
        ({"state_slots": 8}, {}, 32),
        ({"state_slots": 8}, {"disable_radix_cache": True}, 200),
        ({"window": 40, "window_pages": 20}, {}, 200),
    ],
)
def test_a_prompt_is_not_cut_where_nothing_is_gained(make_rig, pools, flags, length):
    rig = make_rig(runner=FakeRunner(256, **pools), **flags)
    rig.run(request("a", text(length), 1))
    assert ends(rig, "a") == [length]


def test_a_long_reply_touches_three_slots(make_rig):
    rig = make_rig(runner=FakeRunner(256, state_slots=50))
    rig.run(request("a", text(10), 500))
    assert sum(state is not None for state in rig.runner.states.values()) == 3


def test_a_preempted_request_resumes_from_its_latest_state(make_rig):
    rig, prompt = make_rig(runner=FakeRunner(256, state_slots=8)), text(10)
    rig.submit(request("a", prompt, 100))
    rig.turn(60)
    rig.scheduler._batcher.preempt_all()
    rig.run()
    assert rig.computed("a") == 109 + 69 - 64
    assert rig["a"].token_ids == continuation(prompt, 100)


def test_a_request_holds_only_its_window(make_rig):
    rig = make_rig(runner=FakeRunner(256, window=33, window_pages=100))
    rig.submit(request("a", text(2000), 100))
    rig.turn(50)
    assert rig.scheduler._cache.pool_counts()["window pages"] == (97, 100)


@pytest.mark.parametrize(("pool", "lost"), [("windows", "9 of its 10"), ("states", "3 of its 4")])
def test_the_idle_check_notices_a_loss_in_each_pool(make_rig, pool, lost):
    rig = make_rig(runner=FakeRunner(256, window=20, window_pages=10, state_slots=4))
    rig.run(request("a", text(100)))
    getattr(rig.scheduler._cache, pool).take()
    with pytest.raises(EngineError, match=f"{lost} {pool[:-1]}"):
        rig.turn()
