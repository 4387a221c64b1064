"""The PyTorch back end in real processes."""

import json
import re

import treadle
from benchmarks import gpu as benchmark
from tests.backends.torch.gpus import IS_REAL


def test_an_engine_follows_a_grammar_beside_free_requests(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(benchmark.TINY | {"eos_token_id": 299}))
    benchmark.write_tokenizer(tmp_path, benchmark.TINY["vocab_size"])
    # The largest share that can be asked for must still start, and survive its largest step.
    options = {"mem_fraction_static": 1.0} if IS_REAL else {"backend": "torch", "threads": 1}
    with treadle.Engine(tmp_path, load_format="dummy", **options) as engine:
        args, kernels = engine.server_args, engine.scheduler_info["kernels"]
        expected = ("cuda", "bfloat16", "Triton") if IS_REAL else ("cpu", "float32", "PyTorch")
        assert (args.device, args.dtype, kernels) == expected
        free = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 1.0, "top_p": 0.9}
        settings = [{"regex": "[a-c]{3}-[0-9]{4}"}, *[free] * (600 if IS_REAL else 3)]
        bound, *others = engine.generate(["Hello there"] * len(settings), settings)
    assert re.fullmatch("[a-c]{3}-[0-9]{4}", bound["text"])
    assert {len(reply["output_ids"]) for reply in others} == {12}
