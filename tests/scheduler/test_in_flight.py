"""Several steps at once: pipeline stages, and running ahead of a GPU."""

import pytest

from tests.scheduler.fake_runner import FakeRunner, logprob
from tests.scheduler.rig import continuation, request, text
from treadle.messages import Cancel, Grammar, LogprobOptions


@pytest.fixture
def ahead(make_rig):
    return lambda pages=256, **flags: make_rig(pages, FakeRunner(pages, runs_ahead=True), **flags)


@pytest.mark.parametrize(("stages", "sizes"), [(2, {6}), (3, {4}), (4, {3})])
def test_decoding_requests_are_dealt_evenly_over_the_stages(make_rig, stages, sizes):
    rig = make_rig(runner=FakeRunner(256, max_steps_in_flight=stages))
    rig.submit(*(request(str(i), text(5), 100) for i in range(12)))
    rig.turn(60)
    assert {len(step) for step in rig.runner.steps[10:]} == sizes
    assert set(rig.runner.in_flight[10:]) == {stages}
    done = [len(rig.work(str(i))) for i in range(12)]
    assert max(done) - min(done) <= 1


@pytest.mark.parametrize("pools", [{}, {"window": 40, "window_pages": 80}, {"state_slots": 8}])
def test_one_long_prompt_keeps_every_stage_at_work(make_rig, pools):
    rig, prompt = make_rig(runner=FakeRunner(256, max_steps_in_flight=3, **pools)), text(2048)
    rig.run(request("a", prompt, 2, logprobs=LogprobOptions(prompt_start=1)))
    assert rig.runner.in_flight[:8] == [1, 2, 3, 3, 3, 3, 3, 3]
    assert rig["a"].prompt_logprobs == [logprob(prompt, p) for p in range(1, 2048)]
    assert rig["a"].token_ids == continuation(prompt, 2)


def test_a_cancelled_prompt_keeps_its_pages_until_its_last_step_is_over(make_rig):
    rig = make_rig(runner=FakeRunner(256, max_steps_in_flight=3))
    rig.submit(request("a", text(2000)))
    rig.turn(3)
    rig.send(Cancel(["a"]))
    assert [rig.load().used_tokens for _ in range(3)] == [2000, 2000, 0]
    assert len(rig.work("a")) == 3


def test_each_step_is_planned_before_the_last_one_ends(ahead):
    rig, prompts = ahead(), [text(20), text(300)]
    rig.run(*(request(str(i), prompt, 40) for i, prompt in enumerate(prompts)))
    assert rig.runner.in_flight == [1] + [2] * 40
    assert rig.computed() == 320 + 2 * 39  # nothing past the last token
    assert [rig[key].token_ids for key in "01"] == [continuation(p, 40) for p in prompts]


def test_the_token_after_a_stop_is_dropped(ahead):
    rig, prompt = ahead(), text(20)
    expected = continuation(prompt, 5)
    rig.run(request("a", prompt, 40, {"stop_token_ids": expected[-1:]}))
    rig.turn()
    assert (rig["a"].token_ids, rig["a"].finish.type) == (expected, "stop")
    assert (rig.computed(), rig.load().used_tokens) == (25, 0)


def test_a_grammar_stops_the_running_ahead_only_while_it_runs(ahead):
    rig = ahead()
    rig.run(request("plain", text(5), 20), request("bound", text(5), 10, {"grammar": Grammar("")}))
    assert [len(step) for step in rig.runner.steps] == [2] * 10 + [1] * 10
    assert rig.runner.in_flight == [1] * 11 + [2] * 9


def test_speculation_waits_for_each_step(ahead):
    rig = ahead(speculative_algorithm="NGRAM")
    rig.run(request("a", text(5), 20))
    assert set(rig.runner.in_flight) == {1}


def test_requests_that_run_ahead_can_be_preempted(ahead):
    rig, prompts = ahead(8), [text(20), text(27)]
    rig.run(*(request(str(i), prompt, 80) for i, prompt in enumerate(prompts)))
    assert (rig["0"].stats.retractions, rig["1"].stats.retractions) == (0, 1)
    assert [rig[key].token_ids for key in "01"] == [continuation(p, 80) for p in prompts]
