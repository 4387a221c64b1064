"""Measures throughput on a GPU beside transformers' continuous batching.

The model has Qwen3-0.6B's shape and random weights, so no network is needed.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import treadle

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
TINY = QWEN3 | {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
TINY |= {"num_hidden_layers": 2}
QWEN3_5 = QWEN3 | {  # the 0.8B model
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
TEMPERATURE = 0.6


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def write_tokenizer(folder: Path, size: int) -> None:
    """A token for each byte, and made-up words for the other ids."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def make_requests(count: int, lengths: list[int], vocabulary: int, seed: int) -> list[Request]:
    chance = random.Random(seed)
    sizes = [(chance.randint(*lengths), chance.randint(*lengths)) for _ in range(count)]
    return [Request(chance.choices(range(vocabulary), k=length), new) for length, new in sizes]


def least_bytes(config: dict, requests: list[Request], dtype: str) -> int:
    """What any engine must read: the weights in each step, and every new token's past KV."""
    layers, width = config["num_hidden_layers"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    rows = config["vocab_size"] + layers * (
        2 * queries + 2 * keys + 3 * config["intermediate_size"]
    )
    weights = max(new for _, new in requests) * rows * config["hidden_size"]
    past = sum(sum(range(len(prompt) + 1, len(prompt) + new)) for prompt, new in requests)
    return (4 if dtype == "float32" else 2) * (weights + past * layers * 2 * keys)


def run_treadle(
    folder: Path, device: str, dtype: str, warm_up: list[Request], requests: list[Request]
) -> tuple[int, float]:
    """Return the tokens generated and the seconds that took."""
    options = {"backend": "torch", "device": device, "dtype": dtype, "load_format": "dummy"}
    with treadle.Engine(folder, num_prompts=len(requests), **options) as engine:
        for batch in (warm_up, requests):
            settings = [{"max_new_tokens": new, "temperature": TEMPERATURE} for _, new in batch]
            start = time.perf_counter()
            replies = engine.generate(None, settings, [prompt for prompt, _ in batch])
        return sum(len(reply["output_ids"]) for reply in replies), time.perf_counter() - start


def run_transformers(
    folder: Path, device: str, dtype: str, warm_up: list[Request], requests: list[Request]
) -> tuple[int, float]:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    sampling = transformers.GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=-1
    )
    limits = {}
    if device == "cpu":  # where it would take most of the machine's memory
        blocks = sum(-(-(len(prompt) + new) // 256) for prompt, new in warm_up + requests)
        limits = {"num_blocks": blocks, "max_batch_tokens": 256}
    batching = transformers.ContinuousBatchingConfig(**limits)
    with (
        model.to(device)
        .eval()
        .continuous_batching_context_manager(sampling, continuous_batching_config=batching)
    ) as manager:
        for batch in (warm_up, requests):
            start = time.perf_counter()
            for prompt, new in batch:
                manager.add_request(prompt, max_new_tokens=new)
            replies = [manager.get_result(timeout=3600) for _ in batch]
        seconds = time.perf_counter() - start
        print(f"transformers' attention: {model.config._attn_implementation}", file=sys.stderr)
        return sum(len(reply.generated_tokens) for reply in replies if reply), seconds


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--requests", type=int, default=256)
    add("--lengths", type=int, nargs=2, default=[100, 1024], help="least and most, in and out")
    add("--tiny", action="store_true", help="use a 2-layer model, to try this script")
    args = parser.parse_args(argv)
    if args.requests < 1 or not 0 < args.lengths[0] <= args.lengths[1]:
        parser.error("--requests and --lengths must be above 0, with the least length first")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        print("PyTorch sees no GPU; --device cpu --tiny tries this script", file=sys.stderr)
        return 2
    config, dtype = TINY if args.tiny else QWEN3, "bfloat16" if args.device == "cuda" else "float32"
    requests = make_requests(args.requests, args.lengths, config["vocab_size"], seed=0)
    warm_up = make_requests(min(args.requests, 8), args.lengths[:1] * 2, config["vocab_size"], 1)
    asked = sum(new for _, new in requests)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        write_tokenizer(folder, config["vocab_size"])
        gigabytes = least_bytes(config, requests, dtype) / 1e9
        print(f"{'engine':14}{'tokens':>9}{'seconds':>10}{'tokens/s':>11}{'GB/s':>10}")
        for engine, run in (("treadle", run_treadle), ("transformers", run_transformers)):
            tokens, seconds = run(folder, args.device, dtype, warm_up, requests)
            if tokens != asked:
                print(f"{engine} generated {tokens} of {asked} tokens", file=sys.stderr)
                return 1
            rates = f"{tokens / seconds:>11.1f}{gigabytes / seconds:>10.3f}"
            print(f"{engine:14}{tokens:>9}{seconds:>10.2f}{rates}", flush=True)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    print(f"on {hardware}, {dtype}, PyTorch {torch.__version__}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
