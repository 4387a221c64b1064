"""Speed at the widths of other models, with random weights."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks import engines
from benchmarks.ceiling import Machine
from benchmarks.engines import MODELS, PRECISIONS, prompt_source
from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.workloads import Workload
from treadle.models.model_config import load_model_config


def _shape(kind: str, layers: int, hidden: int, inner: int, heads: tuple[int, int, int]) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    sizes |= zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    common = {"dtype": "bfloat16", "tie_word_embeddings": True, "max_position_embeddings": 8192}
    return {"model_type": kind, "vocab_size": 151_936} | sizes | common


SHAPES = {
    "Qwen2.5-1.5B": _shape("qwen2", 28, 1536, 8960, (12, 2, 128)),
    "Llama-3.1-8B, 4 layers": _shape("llama", 4, 4096, 14336, (32, 8, 128))
    | {"vocab_size": 128_256},
    "Qwen3.5-0.8B": _shape("qwen3_5_text", 24, 1024, 3584, (8, 2, 256))
    | {"vocab_size": 248_320, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "Qwen3-30B-A3B, 4 layers": _shape("qwen3_moe", 4, 2048, 6144, (32, 4, 128))
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
LOADS = [Workload("decode", 1, 1, 0, 4, 32), Workload("prefill", 1, 1, 0, 512, 1)]


def measure_shape(name: str, precision: str, machine: Machine) -> None:
    source = prompt_source(MODELS["135M"], 0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_text(json.dumps(SHAPES[name]))
        shutil.copy(fetch_metadata(MODELS["135M"]) / "tokenizer.json", folder)
        config, report = load_model_config(folder), []
        with engines.treadle(folder, precision, "--load-format", "dummy") as engine:
            weight_bytes = engine.post("/server_info")["weight_bytes"]
            for load in LOADS:
                seconds = engine.run(load, source)["seconds"][0]
                least = sum(
                    machine.least_seconds(load, config, weight_bytes, PRECISIONS[precision])
                )
                tokens = max(load.prompt_tokens, load.output_tokens)
                report.append(f"{load.name} {tokens / seconds:.1f} tok/s ({least / seconds:.0%})")
    print(f"{name}, {weight_bytes / 1e6:.0f} MB: {', '.join(report)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", nargs="?", choices=PRECISIONS, default="int8")
    chosen, this_machine = parser.parse_args().precision, Machine.measure()
    print(f"{this_machine}; shares of its ceiling are in brackets")
    for shape in SHAPES:
        measure_shape(shape, chosen, this_machine)
