"""LoRA adapters against PEFT, through the runner."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.adapters import write_adapter
from tests.models.families import CONFIGS, LONG_PROMPT, PROMPT, VOCABULARY, write_model
from tests.models.gguf.converted import GGUF_CONFIGS, convert
from tests.models.scoring import load, score
from tests.models.test_quantized import FOLDER, IDS, WANTED
from tests.models.test_shards import run_ranks
from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError, ModelError
from treadle.models.adapters import Adapters
from treadle.models.model_config import fetch_supported_config
from treadle.planner.adapters import settle_adapters
from treadle.planner.footprint import fullest

ALL_IDS = range(VOCABULARY)
ATTENTION = ["q_proj", "v_proj", "o_proj"]


def holding(*paths, rank=8):
    return {"adapter_room": partial(Adapters, 3, rank), "adapter_paths": list(map(str, paths))}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_matches_peft(tiny_family, tmp_path, family):
    folder, plain = tiny_family(family)
    has_experts = "experts" in json.dumps(CONFIGS[family])
    targets = ATTENTION if has_experts else "all-linear"
    expected = write_adapter(folder, tmp_path, prompt=PROMPT, target_modules=targets)
    assert np.abs(expected - plain).max() > 0.3
    found = score(load(folder, **holding(tmp_path)), PROMPT, ALL_IDS, slots=[0])
    assert np.abs(found - expected).max() < 0.025
    shared = run_ranks(folder, 3, 2, slot=1, backend="torch", **holding(tmp_path, tmp_path))[0]
    assert np.abs(shared - expected).max() < 3e-4


def test_scales_and_ranks_by_pattern_on_several_ranks(tiny_family, tmp_path):
    folder, _ = tiny_family("llama")
    patterns = {
        "rank_pattern": {"up_proj": 3, r"1\.self_attn\.._proj": 17},
        "alpha_pattern": {"^model.*down_proj": 2},
    }
    expected = write_adapter(
        folder, tmp_path, prompt=PROMPT, use_rslora=True, lora_alpha=3, **patterns
    )
    assert (
        np.abs(run_ranks(folder, 2, 2, slot=0, **holding(tmp_path, rank=17))[0] - expected).max()
        < 0.025
    )


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_no_bit_depends_on_the_other_adapters_of_a_batch(tiny_family, tmp_path, quantization):
    folder, paths = tiny_family("qwen3")[0], [tmp_path / "a", tmp_path / "b"]
    write_adapter(folder, paths[0], 1)
    write_adapter(folder, paths[1], 2, r=2, target_modules=["v_proj", "gate_proj"])
    runner, prompt = load(folder, quantization=quantization, **holding(*paths)), LONG_PROMPT[:150]
    alone = [score(runner, prompt, ALL_IDS, len(prompt), slots=[slot]) for slot in (0, 1, -1)]
    assert np.array_equal(alone[2], score(load(folder, quantization=quantization), prompt, ALL_IDS))
    assert min(np.abs(alone[i] - alone[i - 1]).max() for i in range(3)) > 0.1
    threaded = load(folder, 16, quantization=quantization, **holding(*paths))
    for own, others in ((0, [1, -1]), (1, [1, 0]), (-1, [0, 1])):
        batch = {"others": [prompt[::-1], prompt[::2]], "slots": [*others, own]}
        assert np.array_equal(score(runner, prompt, ALL_IDS, 13, **batch), alone[own])
        late = score(threaded, prompt, ALL_IDS, [100, *range(140, 151)], first=120, **batch)
        assert np.array_equal(late, alone[own][119:])


def test_over_a_gguf_file_whose_rows_and_columns_are_reordered(tmp_path):
    names = ["llama", "qwen3_5", "granite4"]
    for name in names:
        write_model(tmp_path / name, GGUF_CONFIGS[name])
    convert([(tmp_path / name, tmp_path / f"{name}.gguf", "--outtype", "q8_0") for name in names])
    for name in names:
        expected = write_adapter(
            tmp_path / name, tmp_path / "adapter", prompt=PROMPT, lora_alpha=24
        )
        runner = load(tmp_path / f"{name}.gguf", **holding(tmp_path / "adapter"))
        errors = [
            np.abs(score(runner, PROMPT, ALL_IDS, slots=[slot]) - expected).mean()
            for slot in (0, -1)
        ]
        assert errors[0] < 0.05 and errors[1] > 0.3


def test_over_gptq_with_shuffled_columns(tmp_path):
    base = FOLDER / "gptq-act-order"
    config = json.loads((base / "config.json").read_text())
    del config["quantization_config"]
    write_model(tmp_path / "plain", config | {"vocab_size": VOCABULARY, "pad_token_id": None})
    write_adapter(tmp_path / "plain", tmp_path / "adapter", lora_alpha=40)
    # Two ranks cut the output projections, whose columns are then in their usual order.
    expected = run_ranks(
        base, 2, 1, IDS, WANTED, 0, backend="torch", **holding(tmp_path / "adapter")
    )[0]
    runner = load(base, **holding(tmp_path / "adapter"))
    errors = [np.abs(score(runner, IDS, WANTED, slots=[slot]) - expected).max() for slot in (0, -1)]
    assert errors[0] < 0.12 and errors[1] > 0.6


def settled(folder, *paths, **flags):
    args = ServerArgs(
        str(folder), backend="cpu", enable_lora=True, lora_paths=list(map(str, paths)), **flags
    )
    return settle_adapters(args, fetch_supported_config(str(folder)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "True for use_dora"),
        ({"modules_to_save": ["norm"]}, "for modules_to_save"),
        ({"bias": "all"}, "'all' for bias"),
        ({"init_lora_weights": "pissa"}, "'pissa' for init_lora_weights"),
        ({"target_modules": ["lm_head"]}, "lm_head.*not supported"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*not supported"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_more_than_plain_lora_is_named(tiny_family, tmp_path, settings, words):
    write_adapter(tiny_family("llama")[0], tmp_path, **settings)
    with pytest.raises(ModelError, match=words):
        settled(tiny_family("llama")[0], tmp_path)


def test_settings_as_people_write_them(tiny_family, tmp_path):
    folder, file = tiny_family("llama")[0], tmp_path / "adapter_config.json"
    write_adapter(folder, tmp_path)
    written = json.loads(file.read_text())
    for keys in ({"peft_type": None, "init_lora_weights": "Gaussian"}, {"bias": "None"}):
        file.write_text(json.dumps(written | keys))
        assert settled(folder, tmp_path).max_lora_rank == 16
    with pytest.raises(ModelError, match="is a file: name PEFT's folder"):
        settled(folder, file)
    assert list(settled(folder, shutil.copytree(tmp_path, tmp_path / "a=b")).adapters.values()) == [
        str(tmp_path / "a=b")
    ]
    file.write_text(json.dumps(written | {"use_rslora": "false"}))
    with pytest.raises(ModelError, match="must be true or false"):
        settled(folder, tmp_path)


def test_an_adapter_that_does_not_fit_is_named_before_any_weights_load(tiny_family, tmp_path):
    folder = tiny_family("llama")[0]
    write_adapter(folder, tmp_path, r=20)
    args = settled(folder, tmp_path)
    assert (args.max_lora_rank, args.max_loaded_loras) == (20, 8)
    for base, flags, words in (
        (folder, {"max_lora_rank": 8}, "rank 20: raise --max-lora-rank"),
        (folder, {"lora_target_modules": ["q_proj"]}, "add it to --lora-target-modules"),
        (folder, {"lora_target_modules": ["query"]}, "has 'query', but this model's are down_proj"),
        (tiny_family("mistral")[0], {}, "is for another model"),
        (tiny_family("gpt2")[0], {}, "not in this model"),
    ):
        with pytest.raises((ModelError, ConfigError), match=words):
            settled(base, tmp_path, **flags)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    save_file(
        {key: it * np.float32("nan") for key, it in tensors.items()},
        tmp_path / "adapter_model.safetensors",
    )
    with pytest.raises(ModelError, match="not finite"):
        load(folder, **holding(tmp_path, rank=20))


def test_the_planner_counts_adapters(tmp_path):
    config = GGUF_CONFIGS["llama"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = fetch_supported_config(str(tmp_path))
    widths = 5 * (256 + 256) + 2 * (128 + 256)
    assert fullest(settled(tmp_path), model).adapters == 8 * 2 * 16 * widths * 2
    args = settled(tmp_path, max_loaded_loras=3, max_lora_rank=64, lora_target_modules=["k_proj"])
    assert fullest(args, model).adapters == 3 * 2 * 64 * (128 + 256) * 2
