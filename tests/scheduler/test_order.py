"""Who runs when: the budget, long prompts, policies, ageing and preemption."""

import pytest

from tests.scheduler.fake_runner import FakeRunner
from tests.scheduler.rig import continuation, request, text
from treadle.scheduler.waiting_queue import MAX_OVERTAKES


def test_steps_mix_decoding_with_full_prompt_chunks(make_rig):
    rig = make_rig(chunked_prefill_size=256)
    rig.run(*(request(str(i), text(128), 64) for i in range(16)))
    sizes = [sum(work.end - work.start for work in step) for step in rig.runner.steps]
    assert sizes[:8] == [256 + 2 * step for step in range(8)]
    assert len(sizes) == 8 + 63


def test_a_tiny_budget_serves_long_prompts(make_rig):
    rig, prompts = make_rig(max_tokens=5, max_running_requests=5), [text(100) for _ in range(7)]
    rig.run(*(request(str(i), prompt, 30) for i, prompt in enumerate(prompts)))
    assert max(sum(w.end - w.start for w in step) for step in rig.runner.steps) == 5
    assert [rig[str(i)].token_ids for i in range(7)] == [continuation(p, 30) for p in prompts]


@pytest.mark.parametrize("long_prompts", [1, 3])
@pytest.mark.parametrize("size", [10, 500])
def test_a_long_prompt_holds_up_neither_streams_nor_shorter_requests(make_rig, long_prompts, size):
    rig = make_rig(8000)
    rig.submit(request("stream", text(5), 500, stream=True))
    rig.turn()
    rig.submit(*(request(f"long {i}", text(30_000)) for i in range(long_prompts)))
    rig.turn(3)
    rig.submit(request("short", text(size), 1))
    rig.turn(-(-size // 32))
    assert rig.has_ended("short")
    assert len(rig["stream"].token_ids) == len(rig.runner.steps)


def test_a_long_conversation_with_a_short_tail_counts_as_short(make_rig):
    rig, history = make_rig(1000), text(4000)
    rig.run(request("earlier", history))
    rig.submit(request("long", text(3000)), request("next long", text(3000)))
    rig.turn()
    rig.submit(request("turn", history + text(10), 1))
    rig.turn()
    assert rig.has_ended("turn")


def test_short_requests_leave_a_long_prompt_half_of_each_step(make_rig):
    rig = make_rig(1000, chunked_prefill_size=64)
    rig.submit(request("long", text(640), 1), request("second", text(640), 1))
    for step in range(40):
        rig.submit(*(request(f"{step}.{i}", text(16), 1) for i in range(4)))
        rig.turn()
        assert rig.has_ended("long") == (step >= 19)
    assert rig.has_ended("second")


def test_a_budget_of_one_prompt_token_is_shared_too(make_rig):
    rig = make_rig(chunked_prefill_size=1)
    rig.submit(request("long", text(100)), request("short", text(3), 1))
    rig.turn(6)
    assert rig.has_ended("short") and rig.computed("long") == 3


def test_priority_goes_before_arrival(make_rig):
    rig = make_rig(max_running_requests=1)
    priorities = {"a": 0, "b": -1, "c": 5, "d": 0, "e": 5}
    rig.run(*(request(key, text(20), priority=p) for key, p in priorities.items()))
    assert rig.start_order() == list("ceadb")


def test_a_higher_priority_does_not_wait_for_a_prompt_in_progress(rig):
    rig.submit(request("low", text(1500)))
    rig.turn()
    rig.submit(request("high", text(1500), priority=1))
    rig.turn()
    assert rig.computed("high") == 128


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "abc"), ("lpm", "cba")])
def test_policies(make_rig, policy, order):
    rig, prefix = make_rig(max_running_requests=1, schedule_policy=policy), text(64)
    # The prefix is cold when they arrive: lpm must look again at each choice.
    rig.run(
        request("warm", prefix + text(1)),
        request("a", text(70)),
        request("b", prefix[:32] + text(38)),
        request("c", prefix + text(6)),
    )
    assert rig.start_order() == ["warm", *order]


@pytest.mark.parametrize(("policy", "priority"), [("lpm", 0), ("fcfs", 1)])
def test_favoured_traffic_cannot_starve_a_request(make_rig, policy, priority):
    rig, prefix = make_rig(max_running_requests=1, schedule_policy=policy), text(64)
    rig.run(request("warm", prefix))
    rig.submit(request("cold", text(70), 1))
    for i in range(40):
        rig.submit(request(str(i), prefix + text(4), 2, priority=priority))
        rig.turn()
    assert rig.start_order().index("cold") == 1 + MAX_OVERTAKES


def test_small_requests_cannot_keep_a_large_one_out_of_memory(make_rig):
    rig = make_rig(20)
    rig.submit(request("first", text(10), 6))
    rig.submit(request("large", text(310), 1))
    for i in range(30):
        rig.submit(request(str(i), text(10), 6))
        rig.turn()
    assert rig.start_order().index("large") == 1 + MAX_OVERTAKES


@pytest.mark.parametrize("disable_radix_cache", [False, True])
@pytest.mark.parametrize(("priority", "victim", "spared"), [(0, "b", "a"), (1, "a", "b")])
def test_preemption(make_rig, priority, victim, spared, disable_radix_cache):
    rig = make_rig(8, disable_radix_cache=disable_radix_cache)
    prompts = {"a": text(20), "b": text(20)}
    rig.submit(request("a", prompts["a"], 80))
    rig.turn()
    rig.run(request("b", prompts["b"], 80, priority=priority))
    assert (rig[victim].stats.retractions, rig[spared].stats.retractions) == (1, 0)
    assert rig.load().retractions == 1
    for key, prompt in prompts.items():
        assert rig[key].token_ids == continuation(prompt, 80)
        assert rig[key].cached_tokens == 0  # its own pages are no hit


@pytest.mark.parametrize(("given", "alone", "beside"), [(None, 256, 28), (100, 100, 100)])
def test_prompt_chunks_are_short_while_a_request_decodes(make_rig, given, alone, beside):
    rig = make_rig(chunked_prefill_size=given)
    rig.submit(request("stream", text(4), 3))
    rig.turn()
    rig.submit(request("long", text(1000)))
    rig.turn(2)
    assert rig.has_ended("stream") and rig.computed("long") == 2 * beside
    rig.turn()
    assert rig.computed("long") == 2 * beside + alone


def test_prompt_chunks_are_short_while_a_stream_is_in_another_stage(make_rig):
    rig = make_rig(runner=FakeRunner(256, max_steps_in_flight=4))
    rig.submit(request("stream", text(4), 100))
    rig.turn(5)
    rig.submit(request("long", text(1000)))
    rig.turn(10)
    assert {work.end - work.start for work in rig.work("long")} == {28}
