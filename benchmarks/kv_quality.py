"""Mean KL divergence that each integer KV cache adds to the float16 one, at a long context.

Both sides have the same weights. The last tokens of one text count, and attend to all of it.
"""

import argparse
import time

import numpy as np

from benchmarks.engines import MODELS, THREADS
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.execution import Pools, Span
from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.workloads import corpus_text
from treadle.models.loader import model_builder
from treadle.models.model_config import load_model_config
from treadle.text.tokenizer import Tokenizer
from treadle.units import PAGE_SIZE

CHUNK, SCORED = 256, 512


def last_logprobs(
    model: str, ids: list[int], kv_dtype: str, quantization: str | None, threads: int
) -> np.ndarray:
    config, pages = load_model_config(fetch_metadata(model)), list(range(len(ids) // PAGE_SIZE))
    pools = Pools(len(pages), len(pages), 1, kv_dtype)
    backend = CpuBackend(config.layer_caches, pools, threads, quantization)
    backend.load(model_builder(config, model, None))
    rows = []
    for start in range(0, len(ids), CHUNK):
        wanted = range(CHUNK if start >= len(ids) - SCORED else 0)
        backend.forward([Span(ids[start : start + CHUNK], start, pages, pages, 0)], wanted)
        for first in wanted[:: backend.logit_rows]:
            backend.logits(first, backend.logit_rows)
            buffer = backend._head.logits
            rows.append(np.array(buffer.floats()).reshape(-1, buffer.stride)[:, : buffer.width])
    logits = np.concatenate(rows).astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="135M", help="a size of SmolLM2, or any model")
    parser.add_argument("--tokens", type=int, default=4096, help=f"a multiple of {CHUNK}")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--threads", type=int, default=THREADS)
    args = parser.parse_args()
    model = MODELS.get(args.model, args.model)
    ids = Tokenizer(fetch_metadata(model)).encode(corpus_text())[: args.tokens]
    if len(ids) != args.tokens or args.tokens % CHUNK:
        parser.error(f"--tokens must be a multiple of {CHUNK}, within the text's length")
    exact = None
    for kv_dtype in ("float16", "int16", "int8"):
        start = time.process_time()
        ours = last_logprobs(model, ids, kv_dtype, args.quantization, args.threads)
        seconds = time.process_time() - start
        exact = ours if exact is None else exact
        divergence = (np.exp(exact) * (exact - ours)).sum(-1)
        print(
            f"{kv_dtype:8} KL {divergence.mean():.6f}, at most {divergence.max():.4f}; same top "
            f"token {np.mean(exact.argmax(-1) == ours.argmax(-1)):.1%}; {seconds:.1f} s of CPU",
            flush=True,
        )


if __name__ == "__main__":
    main()
