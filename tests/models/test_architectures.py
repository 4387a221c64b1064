"""Every architecture against transformers, through the runner."""

import json
import re
from functools import partial

import numpy as np
import pytest

from tests.models.families import CONFIGS, LONG_PROMPT, PROMPT, VOCABULARY, reference_logprobs
from tests.models.scoring import check_no_bit_changes, load, score
from treadle.checkpoint.model_files import fetch_weights

ALL_IDS = range(VOCABULARY)
each_family = pytest.mark.parametrize("family", CONFIGS)


@each_family
@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", 0.02), ("torch", 2e-4)])
def test_logprobs_match_transformers(tiny_family, family, backend, tolerance):
    folder, expected = tiny_family(family)
    assert expected.std() > 0.5
    runner = load(folder, backend=backend)
    assert np.abs(score(runner, PROMPT, ALL_IDS) - expected).max() < tolerance
    # Token by token, beside another request, and with most rows dropped before the head.
    late = score(runner, PROMPT[:40], ALL_IDS, chunk_size=1, others=[PROMPT[::-5]], first=30)
    assert np.abs(late - expected[29:39]).max() < tolerance


@each_family
def test_logprobs_match_over_several_blocks_of_attention(tiny_family, tmp_path, family):
    # Among so many tokens a router has near ties, which f16 keys tip, so all 5 experts are used.
    config = re.sub(r'(_per_tok|top_k_experts)": 2', r'\1": 5', json.dumps(CONFIGS[family]))
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").symlink_to(tiny_family(family)[0] / "model.safetensors")
    expected = reference_logprobs(tmp_path, LONG_PROMPT)
    steps = [101, 250, *range(251, 260), len(LONG_PROMPT)]  # single tokens over a block's edge
    for backend, tolerance in (("cpu", 0.02), ("torch", 2e-4)):
        found = score(load(tmp_path, backend=backend), LONG_PROMPT, ALL_IDS, steps)
        assert np.abs(found - expected).max() < tolerance


@each_family
@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.02), ("int4", 0.4)])
def test_quantized_logprobs_stay_close(tiny_family, family, quantization, most):
    folder, expected = tiny_family(family)
    found = score(load(folder, quantization=quantization), PROMPT, ALL_IDS)
    # The median, as a few tokens go to other experts. An unrelated model's KL would be about 1.
    assert 1e-5 < np.median((np.exp(expected) * (expected - found)).sum(axis=1)) < most


@each_family
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_no_bit_depends_on_chunks_batch_or_threads(tiny_family, family, quantization):
    folder, _ = tiny_family(family)
    check_no_bit_changes(partial(load, folder, quantization=quantization))


def test_longrope_follows_the_context_length_and_says_so(tiny_family, caplog):
    folder, _ = tiny_family("phi3")
    short = PROMPT[:60]
    expected = reference_logprobs(folder, short)
    assert np.abs(score(load(folder, context_length=64), short, ALL_IDS) - expected).max() < 0.02
    assert "long factors" not in caplog.text
    assert np.abs(score(load(folder, context_length=65), short, ALL_IDS) - expected).max() > 0.2
    assert "--context-length 64 selects the short ones" in caplog.text


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_match_transformers(name):
    from tokenizers import Tokenizer

    folder = fetch_weights(name)[0].parent
    text = (
        "A treadle is a lever worked by the foot. It turned the wheels of lathes, looms and "
        "sewing machines long before there were motors, and it left both hands free for the work."
    )
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected = reference_logprobs(folder, token_ids)
    wanted = sorted({*token_ids, *expected.argmax(axis=1).tolist()})
    for backend, tolerance in (("cpu", 0.02), ("torch", 1e-3)):
        found = score(load(name, backend=backend), token_ids, wanted)
        assert np.abs(found - expected[:, wanted]).max() < tolerance


@pytest.mark.parametrize(
    ("family", "threads", "tokens"), [("qwen3", 1, 64), ("qwen3", 3, 96), ("qwen3_moe", 1, 128)]
)
def test_threads_and_experts_take_more_tokens_to_fill_a_step(tiny_family, family, threads, tokens):
    assert load(tiny_family(family)[0], threads).ample_tokens_per_step == tokens
