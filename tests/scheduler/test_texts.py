"""Texts that are embedded, on real runners."""

import pytest

from tests.models.encoders import config_of, pooled, write_encoder
from tests.models.families import LONG_PROMPT
from tests.scheduler.rig import Recording, request
from treadle.messages import Cancel, Continue, Pause, PoolingOptions
from treadle.runner.model_runner import ModelRunner


def text(key, ids, call="", **options):
    return request(key, list(ids), 0, call=call, pooling=PoolingOptions(**options))


def documents(count, call="bulk"):
    return [text(f"{call}{n}", LONG_PROMPT[n % 50 :][: 10 + n % 90], call) for n in range(count)]


def runner_of(folder, name):
    write_encoder(folder, config_of(name))
    return ModelRunner(model_path=str(folder), threads=1, num_pages=256)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return runner_of(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture
def rig(make_rig, encoder):
    return make_rig(runner=Recording(encoder), context_length=330, chunked_prefill_size=200)


def test_texts_of_all_calls_fill_steps_whole(rig, encoder):
    texts = [*documents(40), *documents(40, "other"), text("long", LONG_PROMPT[:300])]
    for own in (texts[:40], texts[40:80], texts[80:]):
        rig.submit(*own)
    rig.run()
    steps = rig.runner.steps
    assert all(work.start == 0 for step in steps for work in step)
    assert all(len(step) == 1 or sum(work.end for work in step) <= 200 for step in steps)
    assert any(len({work.key[0] for work in step}) > 1 for step in steps)
    assert len(steps) < 1.4 * sum(len(it.input_ids) for it in texts) / 200
    for it in texts:
        assert rig[it.key].pooled == pooled(encoder, [it.input_ids]).tobytes()


def test_a_query_waits_for_no_more_than_a_step_of_a_large_call(rig):
    rig.submit(*documents(2000))
    for number in range(30):
        rig.turn(2)
        rig.submit(text(f"query{number}", [5, 6, 7]))
        rig.turn(2)
        assert rig[f"query{number}"].finish.type == "stop"
    assert sum(map(rig.has_ended, rig.submitted)) < 1000
    rig.send(Cancel(rig.submitted))
    rig.run()


def test_a_pause_holds_texts(rig):
    rig.submit(*documents(30))
    rig.call(Pause(mode="retract"))
    rig.turn(3)
    assert rig.load().queued_requests == 30
    rig.call(Continue())
    rig.run()
    assert all(rig[key].pooled for key in rig.submitted)


def test_what_a_plugin_may_have_broken_is_refused(rig):
    rig.run(request("generates", [1, 2]))
    rig.run(text("all prompt", [1, 2], first_pooled=2))
    assert [rig[key].finish.status for key in rig.submitted] == [400, 400]


def test_a_causal_embedder_is_chunked_and_reuses_prefixes(make_rig, tmp_path):
    runner, ids = runner_of(tmp_path, "qwen3"), LONG_PROMPT[:100]
    expected = pooled(runner, [ids]).tobytes()
    rig = make_rig(runner=Recording(runner), context_length=200, chunked_prefill_size=30)
    rig.run(text("first", ids))
    rig.run(text("again", ids))
    assert (len(rig.runner.steps), rig["again"].cached_tokens) == (5, 96)
    assert rig["first"].pooled == rig["again"].pooled == expected
