"""A call with many replies, or a long context, beside other requests."""

from collections import Counter

import pytest

from tests.scheduler.fake_runner import FakeRunner
from tests.scheduler.rig import continuation, request, text
from treadle.messages import Cancel, Grammar, TextOptions
from treadle.scheduler import radix_cache, resume_points


def submit_call(rig, name, count, prompt=4, new=4, **fields):
    rig.submit(
        *(request(f"{name} {i}", text(prompt), new, call=name, **fields) for i in range(count))
    )


def steps_to_end(rig, small):
    before = len(rig.runner.steps)
    rig.submit(small)
    while not rig.has_ended(small.key):
        rig.turn()
    return rig.runner.steps[before:]


def tokens_of(step, name):
    return sum(work.end - work.start for work in step if work.key.startswith(name))


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
@pytest.mark.parametrize(("prompt", "new"), [(2, 1), (40, 1), (2, 60)])
@pytest.mark.parametrize("calls", [1, 3])
def test_one_request_passes_the_many_of_other_calls(make_rig, calls, prompt, new, policy):
    rig = make_rig(schedule_policy=policy)
    for name in range(calls):
        submit_call(rig, f"many {name}", 200, prompt, new)
    rig.turn(20)
    assert len(steps_to_end(rig, request("small", text(20), 4))) <= 5


def test_one_request_waits_for_only_the_first_of_a_calls_long_prompts(make_rig):
    rig = make_rig(512)
    rig.submit(*(request(f"many {i}", text(255), 1, call="many") for i in range(12)))
    rig.turn()
    steps = steps_to_end(rig, request("small", text(20), 1))
    assert sum(tokens_of(step, "many") for step in steps) <= 512


@pytest.mark.parametrize("options", [{}, {"runs_ahead": True}, {"max_steps_in_flight": 2}])
@pytest.mark.parametrize(("pages", "slots"), [(256, 4), (12, 32)])
def test_a_call_gives_up_slots_and_pages_and_loses_nothing(make_rig, pages, slots, options):
    rig = make_rig(pages, FakeRunner(pages, **options), max_running_requests=slots)
    submit_call(rig, "many", 6, new=120)
    rig.turn(70)
    assert len(steps_to_end(rig, request("small", text(20), 4))) <= 12
    rig.run()
    assert rig.load().retractions and not rig["small"].stats.retractions
    for key, sent in rig.requests.items():
        assert rig[key].token_ids == continuation(sent.input_ids, sent.sampling.max_new_tokens)


@pytest.mark.parametrize(("size", "priority"), [(2, 0), (8, 1)])
def test_a_call_within_its_share_or_of_a_higher_priority_keeps_its_slots(make_rig, size, priority):
    rig = make_rig(max_running_requests=8)
    for name in range(8 // size):
        submit_call(rig, f"call {name}", size, new=20, priority=priority)
    rig.run(request("late", text(4)))
    assert not rig.load().retractions


def test_steady_traffic_does_not_starve_a_large_call(make_rig):
    rig = make_rig(max_running_requests=4)
    submit_call(rig, "many", 6, new=8)
    for step in range(120):
        for i in range(2):
            rig.submit(request(f"{step}.{i}", text(4), 2))
        rig.turn()
    assert all(rig.has_ended(f"many {i}") for i in range(6))


@pytest.mark.parametrize(
    ("fields", "turns"),
    [
        ({"sampling": {"grammar": Grammar(source="any")}}, 14),
        ({"sampling": {"logit_bias": dict.fromkeys(range(16384), 1.0)}}, 10),
        ({"text": TextOptions(stop_regex=list("abcdefghijklmnop"))}, 6),
    ],
)
def test_replies_that_cost_more_to_draw_get_fewer_turns(make_rig, fields, turns):
    rig = make_rig(2000, max_running_requests=1000)
    submit_call(rig, "many", 100, prompt=1, new=15, **fields)
    rig.turn(5)
    steps = steps_to_end(rig, request("small", text(4), 8))
    assert max(tokens_of(step, "many") for step in steps[1:]) == turns


def test_the_replies_of_a_call_take_turns_while_another_runs(make_rig):
    rig = make_rig(2000, max_running_requests=1000)
    submit_call(rig, "many", 500, prompt=1, new=15)
    rig.turn(10)
    assert len(rig.runner.steps[-1]) == 192
    steps = steps_to_end(rig, request("small", text(4), 18))
    assert [tokens_of(step, "many") for step in steps] == [28] * 18
    turns = Counter(work.key for step in steps for work in step)
    assert len(turns) == 501


def test_tokens_far_into_a_context_count_for_more(make_rig):
    runner = FakeRunner(256)
    runner.attention_parity = 600
    rig = make_rig(runner=runner)
    rig.submit(request("long", text(3000), 1))
    while rig.computed("long") < 1800:
        rig.turn()
    sizes = [work.end - work.start for work in rig.work("long")]
    assert sizes[:2] == [256, 256] and 96 <= sizes[-1] < 110
    assert tokens_of(steps_to_end(rig, request("small", text(4), 3))[-1], "long") == 7


def test_a_call_compiles_one_grammar_at_a_time(rig):
    keys = [str(number) for number in range(50)]
    rig.runner.compiling.update(keys)
    rig.submit(*(request(k, text(4), 2, {"grammar": Grammar(k)}, call="many") for k in keys))
    steps_to_end(rig, request("small", text(4), 2, {"grammar": Grammar("other")}))
    assert rig.runner.known == {"0"}
    rig.send(Cancel(keys[40:]))
    rig.runner.compiling.clear()
    rig.run()
    assert [len(rig[key].token_ids) for key in keys] == [2] * 40 + [0] * 10


@pytest.mark.parametrize("options", [{}, {"state_slots": 16}])
def test_waiting_replies_share_their_prompt_and_its_look_up(make_rig, monkeypatch, options):
    rig, prompt, calls = make_rig(runner=FakeRunner(256, **options)), text(1600), Counter()
    rig.run(request("earlier", prompt))
    for module, name in ((radix_cache, "_key"), (resume_points, "prefix_hashes")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real: calls.update([f.__name__]) or f(*a))
    rig.scheduler._submit([request(str(i), prompt, call="many") for i in range(200)])
    assert calls["_key"] < 2 * 100 and calls["prefix_hashes"] <= 1
    assert all(sequence.token_ids is prompt for sequence in rig.scheduler._open.values())
