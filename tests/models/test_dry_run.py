"""The planner's sizes against those that a loaded runner reports, rank by rank."""

import json

import pytest

import treadle
from tests.models.families import CONFIGS
from tests.models.gguf.test_models import CASES, every_type
from tests.models.gguf.writer import BLOCK_TYPES, SHAPE, random_tensors, write_gguf
from tests.models.scoring import PAGES_EACH, REQUESTS, load
from tests.models.test_shards import Stage, ThreadCollectives
from treadle.args.server_args import ServerArgs
from treadle.modeling import Decoder, MixtureOfExperts, Mlp, PreNormLayer, SelfAttention
from treadle.models.model_config import fetch_supported_config
from treadle.planner.footprint import footprints, shards_of
from treadle.units import PAGE_SIZE

OPTIONS = [
    {"backend": "cpu"},
    {"backend": "cpu", "quantization": "int8"},
    {"backend": "cpu", "quantization": "int4"},
    {"backend": "torch", "dtype": "bfloat16"},
]
POOLS = (*[PAGES_EACH * REQUESTS * PAGE_SIZE] * 2, REQUESTS)  # as `load` makes them


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("treadle.models.registry._registered", {})


def check(path, layouts=((1, 1), (3, 2)), options=OPTIONS):
    config = fetch_supported_config(str(path))
    for tp_size, pp_size in layouts:
        stages = [Stage(tp_size) for _ in range(pp_size)]
        for flags in options:
            args = ServerArgs("m", tp_size=tp_size, pp_size=pp_size, **flags)
            runners = (
                load(path, shard=shard, collectives=ThreadCollectives(stages, shard), **flags)
                for shard in shards_of(args)
            )
            described = [runner.describe() for runner in runners]
            loaded = [(it["weight_bytes"], it["cache_bytes"]) for it in described]
            planned = [(it.weights, it.cache_bytes(*POOLS)) for it in footprints(args, config)]
            assert planned == loaded, (tp_size, flags)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family(tiny_family, tmp_path, family):
    (tmp_path / "model.safetensors").symlink_to(tiny_family(family)[0] / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family] | {"dtype": "bfloat16"}))
    check(tmp_path)


def test_layers_that_are_counted_once(tmp_path):
    config = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 20, "mlp_only_layers": [0, 1, 7, 9, 19]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, [(1, 2)], [flags | {"load_format": "dummy"} for flags in OPTIONS])


@pytest.mark.parametrize("name", CASES)
def test_gguf_files_whose_layers_differ_in_type(tmp_path, name):
    architecture, keys, biases = CASES[name][0]
    keys = SHAPE | keys | {"block_count": 3}
    tensors = random_tensors(architecture, every_type(0), keys, biases)
    path = write_gguf(tmp_path / "model.gguf", architecture, keys, tensors)
    check(path, [(1, 1)], [*OPTIONS, {"backend": "cpu", "load_format": "dummy"}])
    check(path, [(3, 1), (2, 2)], OPTIONS[:1])  # these ranks cut blocks, which become floats


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "F16", "BF16", "F32"])
def test_each_gguf_type(tmp_path, kind):
    path = write_gguf(tmp_path / "model.gguf", tensors=random_tensors(kind_of=lambda _: kind))
    check(path, [(1, 1), (2, 1)], OPTIONS[:1])


class Uneven(Decoder):
    """Its second layer has a block that nothing in `config.json` tells of."""

    def layer(self, weights):
        mlp = Mlp.load(weights) if weights.layer.mlp_size else None
        mlp = mlp or MixtureOfExperts(weights, "gate", normalize=True)
        mixer = Mlp.load(weights) if weights.index == 1 else SelfAttention.load(weights)
        return PreNormLayer(weights.norm("a"), mixer, weights.norm("b"), mlp)


@pytest.mark.parametrize("model_type", ["uneven", "qwen3_moe"])
def test_an_architecture_from_outside(tmp_path, model_type):
    treadle.register_model(model_type, Uneven)
    changes = {"model_type": model_type, "num_hidden_layers": 4, "mlp_only_layers": [1, 2]}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_moe"] | changes))
    layers = fetch_supported_config(str(tmp_path)).layers
    assert [layer.experts for layer in layers] == [5, 0, 0, 5]
    check(tmp_path, options=[flags | {"load_format": "dummy"} for flags in OPTIONS])
