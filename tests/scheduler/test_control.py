"""Pausing, flushing and swapping weights."""

import pytest

from tests.scheduler.fake_runner import FakeRunner, logprob
from tests.scheduler.rig import continuation, request, text
from treadle.messages import Continue, FlushCache, LogprobOptions, Pause, UpdateWeights


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize(
    ("mode", "running", "queued"), [("abort", 0, 1), ("retract", 0, 2), ("in_place", 1, 1)]
)
def test_pause_modes(make_rig, mode, running, queued, in_flight):
    rig, prompt = make_rig(runner=FakeRunner(256, max_steps_in_flight=in_flight)), text(20)
    rig.submit(request("a", prompt, 10))
    rig.turn(3)
    assert rig.call(Pause(mode=mode)).load.paused and not rig.runner.unfinished
    steps = len(rig.runner.steps)
    rig.submit(request("b", text(5)))
    rig.turn(3)
    load = rig.load()
    assert (load.running_requests, load.queued_requests) == (running, queued)
    assert len(rig.runner.steps) == steps
    assert not rig.call(Continue()).load.paused
    rig.run()
    assert rig["a"].token_ids == continuation(prompt, steps if mode == "abort" else 10)
    assert rig["b"].finish.type == "length"


def test_prompt_logprobs_survive_a_retraction_and_a_flush(make_rig):
    rig, prompt = make_rig(chunked_prefill_size=25), text(100)
    rig.submit(request("a", prompt, logprobs=LogprobOptions(prompt_start=1)))
    rig.turn(2)
    rig.call(Pause(mode="retract"))
    assert rig.call(FlushCache()).success
    rig.call(Continue())
    rig.run()
    assert rig.computed() == 50 + 103
    assert rig["a"].prompt_logprobs == [logprob(prompt, p) for p in range(1, 100)]


def test_flush_needs_an_idle_scheduler(rig):
    prompt = text(40)
    rig.submit(request("a", prompt))
    rig.turn()
    refusal = rig.call(FlushCache())
    assert not refusal.success and "1 requests are running" in refusal.message
    rig.run(request("b", prompt))
    assert rig.call(FlushCache()).success
    rig.run(request("c", prompt))
    assert (rig["b"].cached_tokens, rig["c"].cached_tokens) == (32, 0)


def test_an_update_lets_started_requests_finish_and_leaves_no_stale_cache(make_rig):
    rig, prompt = make_rig(8, max_running_requests=2), text(20)
    rig.submit(request("a", prompt, 90), request("b", text(20), 90), request("queued", prompt))
    rig.turn()
    update = UpdateWeights(model_path="second", weight_version="v2")
    assert rig.call(update) is None
    rig.run()
    assert rig["b"].stats.retractions
    weights = {key: {work.weights for work in rig.work(key)} for key in rig.replies}
    assert weights == {"a": {"first"}, "b": {"first"}, "queued": {"second"}}
    assert (rig["b"].weight_version, rig["queued"].weight_version) == ("default", "v2")
    reply = rig.control_replies[update.call_id]
    assert reply.success and (reply.load.model_path, reply.load.weight_version) == ("second", "v2")


def test_an_update_can_abort_instead_of_waiting(rig):
    prompt = text(40)
    rig.submit(request("a", prompt, 100))
    rig.turn()
    assert rig.call(UpdateWeights(model_path="second", abort_all_requests=True)).success
    rig.run(request("b", prompt))
    assert (rig["a"].finish.type, rig["b"].cached_tokens) == ("abort", 0)


def test_an_update_during_a_pause_recomputes_the_paused_requests(rig):
    rig.submit(request("a", text(40), 10))
    rig.turn()
    rig.call(Pause(mode="in_place"))
    assert rig.call(UpdateWeights(model_path="second")).success
    rig.call(Continue())
    assert rig.work("a")[1] == ("a", 0, 41, 0, "second")


def test_a_failed_update_changes_nothing(rig):
    prompt = text(40)
    rig.run(request("a", prompt))
    reply = rig.call(UpdateWeights(model_path="missing", weight_version="v2"))
    assert (reply.success, reply.message) == (False, "missing has no config.json")
    assert (reply.load.model_path, reply.load.weight_version) == ("first", "default")
    rig.run(request("b", prompt))
    assert rig["b"].cached_tokens == 32
