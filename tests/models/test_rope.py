"""RoPE's frequencies and scale against transformers, at the sizes of real models."""

import json

import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from treadle.models.model_config import load_model_config
from treadle.models.rope import make_rope

TRAINED = {"original_max_position_embeddings": 4096}
FACTORS = {"short_factor": [1 + n / 50 for n in range(64)], "long_factor": list(range(1, 65))}


def config_with(folder, rope):
    config = {"model_type": "llama", "max_position_embeddings": 16384, "rope_theta": 5e5}
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": rope}))
    return load_model_config(folder)


@pytest.mark.parametrize("context_length", [4096, 4097])
@pytest.mark.parametrize(
    "rope",
    [
        {"type": "linear", "factor": 8.0},
        {"type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | TRAINED,
        {"type": "yarn", "factor": 4.0} | TRAINED,
        {"type": "yarn", "factor": 4.0},
        {"type": "yarn", "factor": 4.0, "attention_factor": 1.5, "truncate": False} | TRAINED,
        {"type": "yarn", "factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0} | TRAINED,
        {"type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0} | TRAINED,
        {"type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.25} | TRAINED,
        {"type": "longrope"} | FACTORS | TRAINED,
        {"type": "longrope", "factor": 32.0} | FACTORS | TRAINED,
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    ],
    ids=lambda rope: "-".join(map(str, [next(iter(rope.values())), *list(rope)[1:]])),
)
def test_scalings_match_transformers(tmp_path, rope, context_length):
    config = config_with(tmp_path, rope)
    found = make_rope(config, config.layers[0], context_length)
    reference = AutoConfig.from_pretrained(tmp_path)
    compute = ROPE_INIT_FUNCTIONS[reference.rope_parameters["rope_type"]]
    frequencies, scale = compute(reference, seq_len=context_length)
    assert found.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5, abs=0)
    assert found.scale == pytest.approx(scale)


def test_yarn_lengthens_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384}
    assert config_with(tmp_path, yarn).max_context_length == 65536
    assert config_with(tmp_path, yarn | TRAINED).max_context_length == 16384
