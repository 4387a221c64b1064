"""Which checkpoints a running model takes, and that no other does it harm."""

import json

import pytest

from tests.scheduler.rig import Rig, request
from tests.tiny_model import write_tiny_model
from treadle.messages import UpdateWeights
from treadle.runner.model_runner import ModelRunner


@pytest.fixture
def rig(tmp_path):
    folder = write_tiny_model(tmp_path / "old", vocab_size=200)
    rig = Rig(8, ModelRunner(model_path=str(folder), threads=1, num_pages=8))
    yield rig
    rig.close()


def answer(rig, key):
    rig.run(request(key, [5, 6, 7], 8))
    return rig[key].token_ids


def test_other_sampling_defaults_are_no_reason_to_refuse(rig, tmp_path):
    before, folder = answer(rig, "before"), write_tiny_model(tmp_path, seed=1, vocab_size=200)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    assert rig.call(UpdateWeights(model_path=str(folder))).success
    assert answer(rig, "after") != before


def test_a_checkpoint_that_cannot_be_used_is_refused_and_changes_nothing(rig, tmp_path):
    before = answer(rig, "before")
    other_eos = write_tiny_model(tmp_path / "eos", vocab_size=200, eos_token_id=9)
    odd_index = write_tiny_model(tmp_path / "index", vocab_size=200)
    (odd_index / "model.safetensors.index.json").write_text('{"weight_map": ["a"]}')
    for path in ("~no-such-user/model", tmp_path / ("a" * 300), odd_index, other_eos):
        reply = rig.call(UpdateWeights(model_path=str(path)))
        assert not reply.success and str(path) in reply.message
    assert answer(rig, "after") == before
