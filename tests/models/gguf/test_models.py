"""Each family's GGUF file against transformers, which is given the file's dequantized weights."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers

from tests.models.families import PROMPT
from tests.models.gguf.writer import (
    BLOCK_TYPES,
    SHAPE,
    VOCABULARY,
    config_of,
    random_tensors,
    write_gguf,
)
from tests.models.scoring import check_no_bit_changes, load, score
from tests.models.test_shards import run_ranks
from treadle.errors import ModelError
from treadle.models.loader import open_checkpoint

ALL_IDS = range(VOCABULARY)
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 64, "yarn_beta_fast": 4.0}
QKV = ("attn_q", "attn_k", "attn_v")
# The file's architecture, keys and biases; then transformers' model type, settings and RoPE.
CASES = {
    "llama": (
        ("llama", {}, (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")),
        ("llama", {"attention_bias": True, "mlp_bias": True}, LLAMA3 | TRAINED),
    ),
    "mistral": (
        ("llama", {"attention.key_length": 64, "rope.scaling.factor": 2.0}, ()),
        ("mistral", {"head_dim": 64}, {"rope_type": "linear", "factor": 2.0}),
    ),
    "qwen2": (
        ("qwen2", {f"rope.scaling.{key}": value for key, value in YARN.items()}, QKV),
        (
            "qwen2",
            {"tie_word_embeddings": True},
            {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0} | TRAINED,
        ),
    ),
    "qwen3": (
        ("qwen3", {"attention.key_length": 64, "attention.value_length": 64}, ()),
        ("qwen3", {"head_dim": 64}, {}),
    ),
    "qwen3moe": (
        (
            "qwen3moe",
            {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 256},
            (),
        ),
        (
            "qwen3_moe",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
            | {"norm_topk_prob": True},
            {},
        ),
    ),
}


# The largest and the mean error. On the CPU, activations are rounded to 8 bits.
TOLERANCES = {"cpu": (0.25, 0.025), "torch": (2e-4, 2e-4)}


def check_close(found, expected, backend, rerouted=0):
    """Rounding may turn a near tie between experts, at up to `rerouted` positions."""
    errors, (largest, mean) = np.abs(found - expected), TOLERANCES[backend]
    assert (errors.max(axis=1) < largest).sum() >= len(errors) - rerouted
    assert errors.mean() < mean


def every_type(first):
    kinds = [*BLOCK_TYPES, "F16", "BF16"]
    order = iter(range(first, 1000))
    return lambda name: kinds[next(order) * 5 % len(kinds)]


def write_case(path, name, kind_of=None):
    """Return transformers' logprobs for the prompt."""
    (architecture, keys, biases), (model_type, settings, rope) = CASES[name]
    keys, kind_of = SHAPE | keys, kind_of or every_type(list(CASES).index(name))
    tensors = random_tensors(architecture, kind_of, keys, biases)
    rope = {"rope_type": "default", "rope_theta": 500.0} | rope
    config = transformers.AutoConfig.for_model(
        model_type, **CONFIG | settings, rope_parameters=rope
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if config.tie_word_embeddings:
        del tensors["output.weight"]
    _fill(model, architecture, tensors)
    if rope["rope_type"] == "llama3":
        plain = 500.0 ** -(np.arange(16) / 16)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = divisors.astype(np.float32), "F32"
    write_gguf(path, architecture, keys, tensors)
    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1).numpy()


def _fill(model, architecture, tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)

    def values(name):
        stored, kind = tensors[name]
        return torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))

    for name, parameter in model.named_parameters():
        if ".experts." in name:
            *_, layer, _, _, parts = name.removesuffix("_proj").split(".")
            stacks = [values(f"blk.{layer}.ffn_{part}_exps.weight") for part in parts.split("_")]
            parameter.data.copy_(torch.cat(stacks, dim=1))
        else:
            parameter.data.copy_(values(names.get_name(name, (".weight", ".bias"))))


@pytest.mark.parametrize("name", CASES)
def test_logprobs_match_transformers_on_both_back_ends_and_on_ranks(tmp_path, name):
    path = tmp_path / "model.gguf"
    expected = write_case(path, name)
    assert expected.std() > 0.5
    for backend in TOLERANCES:
        rerouted = 2 * (name == "qwen3moe" and backend == "cpu")
        alone = score(load(path, backend=backend), PROMPT, ALL_IDS)
        check_close(alone, expected, backend, rerouted)
        # Three ranks cut blocks of 256 columns; two cut some and keep others.
        for tp_size, pp_size in ((3, 1), (2, 2)):
            shared, _ = run_ranks(path, tp_size, pp_size, backend=backend)
            check_close(shared, expected, backend, rerouted)


def test_no_bit_depends_on_chunks_batch_or_threads(tmp_path):
    path = tmp_path / "model.gguf"
    architecture, keys, _ = CASES["qwen3moe"][0]
    keys = SHAPE | keys | {"context_length": 320}
    write_gguf(path, architecture, keys, random_tensors(architecture, every_type(4), keys))
    check_no_bit_changes(partial(load, path))


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.003), ("int4", 0.1)])
def test_a_file_can_be_quantized_again(tmp_path, quantization, most):
    expected = write_case(tmp_path / "model.gguf", "llama")
    found = score(load(tmp_path / "model.gguf", quantization=quantization), PROMPT, ALL_IDS)
    assert 1e-5 < (np.exp(expected) * (expected - found)).sum(axis=1).mean() < most


@pytest.mark.parametrize(("kind", "most"), [("Q4_0", 1.02), ("Q4_K", 1.13), ("F16", 1.02)])
def test_a_file_stays_about_its_size_in_memory(tmp_path, kind, most):
    path = write_gguf(tmp_path / "model.gguf", tensors=random_tensors(kind_of=lambda name: kind))
    assert 0.95 < load(path).describe()["weight_bytes"] / path.stat().st_size < most


def test_any_rows_of_q_are_read_in_their_first_order(tmp_path):
    tensors = random_tensors(kind_of=lambda name: "Q5_K")
    path = str(write_gguf(tmp_path / "model.gguf", tensors=tensors))
    checkpoint = open_checkpoint(config_of(path), path, None)
    query = checkpoint.tensor("model.layers.1.self_attn.q_proj.weight", 256, 256)
    for start, stop in ((0, 256), (7, 9), (31, 100), (255, 256)):
        [(first, data)] = query.slices(start, stop)
        assert (first, bytes(data)) == (
            start,
            tensors["blk.1.attn_q.weight"][0][start:stop].tobytes(),
        )


def test_weights_are_replaced_from_a_file_that_was_written_again(tmp_path):
    path = tmp_path / "model.gguf"
    write_case(path, "qwen3", lambda name: "Q4_0")
    runner = load(path)
    expected = write_case(path, "qwen3", lambda name: "Q6_K")
    assert np.abs(score(runner, PROMPT, ALL_IDS) - expected).max() > 1
    runner.update_weights(str(path))
    check_close(score(runner, PROMPT, ALL_IDS), expected, "cpu")


def test_a_tensor_that_does_not_fit_the_keys_is_named(tmp_path):
    keys = SHAPE | {"feed_forward_length": 256}
    path = write_gguf(tmp_path / "model.gguf", keys=keys, tensors=random_tensors())
    with pytest.raises(
        ModelError, match=r"shape \(512, 256\) for blk.0.ffn_gate.* imply \(256, 256\)"
    ):
        load(path)
