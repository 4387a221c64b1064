"""The speed of each stored weight type and of adapters, at the 1.7B's shape, with random codes."""

import argparse
import asyncio
import json
import shutil
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import uvloop
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks import engines
from benchmarks.engines import MODELS, gguf_path, prompt_source
from treadle.checkpoint.model_files import fetch_weights
from treadle.cli.measure import measure
from treadle.cli.workloads import WORKLOADS, Workload

MODEL = MODELS["1.7B"]
TYPES = "Q4_K IQ4_NL IQ4_XS MXFP4 Q2_K Q3_K IQ3_S awq gptq"
LOADS = [Workload("one stream", 1, 1, 0, 4, 64), Workload("prefill", 1, 1, 0, 512, 1)]
ADAPTERS, RANK = 8, 16
_random = np.random.default_rng(0)


def _shapes() -> dict[str, list[int]]:
    with safe_open(fetch_weights(MODEL)[0], "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


def write_gguf(template: Path, kind: str, folder: Path) -> Path:
    reader, path = gguf.GGUFReader(template), folder / f"{kind}.gguf"
    fields = {key: it.contents() for key, it in reader.fields.items() if "GGUF." not in key}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    block_type = gguf.GGMLQuantizationType[kind]
    for tensor in reader.tensors:
        if len(tensor.shape) == 1:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        shape = gguf.quant_shape_to_byte_shape(tensor.shape[::-1].tolist(), block_type)
        # Any of these bytes makes a small, finite scale.
        least = 0x70 if kind == "MXFP4" else 0x08
        blocks = _random.integers(least, least + 8, shape, np.uint8)
        writer.add_tensor(tensor.name, blocks, raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_checkpoint(method: str, folder: Path) -> Path:
    """Four bits in groups of 128. As in published files, the embeddings keep 16 bits."""

    def words(*shape: int) -> np.ndarray:
        return _random.integers(-(2**31), 2**31, shape, np.int32)

    tensors, source = {}, fetch_weights(MODEL)[0].parent
    for name, shape in _shapes().items():
        if "_proj" not in name:
            tensors[name] = (_random.random(shape, np.float32) / 8).astype(np.float16)
            continue
        (outputs, inputs), module = shape, name.removesuffix("weight")
        zeros, is_awq = words(inputs // 128, outputs // 8), method == "awq"
        codes = words(inputs, outputs // 8) if is_awq else words(inputs // 8, outputs)
        tensors[module + "qweight"] = codes
        tensors[module + "qzeros"] = zeros if is_awq else np.full_like(zeros, 0x77777777)
        tensors[module + "scales"] = np.full((inputs // 128, outputs), 1e-3, np.float16)
    settings = {"quant_method": method, "bits": 4, "group_size": 128, "sym": method == "gptq"}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "tokenizer.json", folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_adapter(folder: Path) -> Path:
    tensors = {}
    for name, shape in _shapes().items():
        if "_proj" in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for half, size in (("A", (RANK, shape[1])), ("B", (shape[0], RANK))):
                tensors[f"{module}.lora_{half}.weight"] = _random.normal(0, 0.01, size).astype("f")
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def types(options: argparse.Namespace, scratch: Path) -> None:
    """Each run lies between two of Q4_0, and is compared with their geometric mean."""
    template, source = gguf_path(options.cache, MODEL, "Q4_0"), prompt_source(MODEL, 0)

    def serve(model: Path) -> engines.HttpEngine:
        return engines.treadle(model, "16-bit", "--disable-weight-cache")

    with serve(write_gguf(template, "Q4_0", scratch)) as base:
        for kind in options.types:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            is_gguf = kind.isupper()
            model = (
                write_gguf(template, kind, folder) if is_gguf else write_checkpoint(kind, folder)
            )
            with serve(model) as engine:
                report = [f"{engine.post('/server_info')['weight_bytes'] / 1e6:.0f} MB"]
                for load in LOADS:
                    turns = [base, engine] * options.repeats + [base]
                    times = [each.run(load, source)["seconds"][0] for each in turns]
                    report.append(_compared(load, times))
            shutil.rmtree(folder)
            print(f"{kind}: {', '.join(report)} of Q4_0", flush=True)


def adapters(options: argparse.Namespace, scratch: Path) -> None:
    """The requests are shared out evenly among the adapters, or all go to the base."""
    names, source = [f"adapter{index}" for index in range(ADAPTERS)], prompt_source(MODEL, 0)
    paths = [f"{name}={write_adapter(scratch / name)}" for name in names]

    async def seconds(load: Workload, models: list[str]) -> float:
        models = models[: load.streams]
        share = replace(
            load, streams=load.streams // len(models), requests=load.requests // len(models)
        )
        runs = await asyncio.gather(*(measure(engine.client, it, source, share) for it in models))
        assert not any(run["failed"] for run in runs), runs
        return max(run["seconds"][0] for run in runs)

    with engines.treadle(MODEL, options.precision, "--lora-paths", *paths) as engine:
        for load in (*LOADS, replace(WORKLOADS["batch"], requests=16)):
            turns = [["default"] * ADAPTERS, names] * options.repeats + [["default"] * ADAPTERS]
            times = [uvloop.run(seconds(load, models)) for models in turns]
            print(f"{_compared(load, times)} of the base", flush=True)


def _compared(load: Workload, times: list[float]) -> str:
    """The times are the reference's and the other's by turns."""
    ratio = engines.speed_ratio(times)
    tokens = load.requests * (load.output_tokens if load.output_tokens > 1 else load.prompt_tokens)
    return f"{load.name} {tokens / statistics.median(times[1::2]):.1f} tok/s, {ratio:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["types", "adapters"])
    parser.add_argument("--types", nargs="+", default=TYPES.split())
    parser.add_argument("--precision", choices=["int8", "int4", "16-bit"], default="int8")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/treadle-peers")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        {"types": types, "adapters": adapters}[chosen.part](chosen, Path(temporary))
