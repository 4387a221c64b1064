"""Mean KL divergence from the fp32 model, for Treadle and llama.cpp on the same tokens.

As in llama-perplexity, the text is cut into chunks of 512 tokens and their second halves count.
"""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.engines import THREADS, llama_program
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.execution import Pools, Span
from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.workloads import corpus_text
from treadle.models.loader import model_builder
from treadle.models.model_config import load_model_config
from treadle.units import PAGE_SIZE

CHUNK, SCORED_FROM = 512, 256


class Reference:
    def __init__(self, model: str, chunks: int) -> None:
        self._model = model
        ids = transformers.AutoTokenizer.from_pretrained(model).encode(
            corpus_text()[: chunks * 4000]
        )
        self._chunks = torch.tensor(ids[: chunks * CHUNK]).view(chunks, CHUNK)
        exact = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        with torch.no_grad():
            logits = (exact(chunk[None]).logits[0, SCORED_FROM:-1] for chunk in self._chunks)
            self._logprobs = [each.log_softmax(-1) for each in logits]

    def treadle(self, file: Path | None, precision: str | None) -> tuple[float, int]:
        """Its divergence, and its bytes of weights."""
        model = str(file or self._model)
        config, pages = load_model_config(fetch_metadata(model)), CHUNK // PAGE_SIZE
        pools = Pools(pages, kv_dtype="int16")  # as `auto` chooses
        backend = CpuBackend(config.layer_caches, pools, THREADS, precision)
        backend.load(model_builder(config, model, None))
        divergences = []
        for ids, exact in zip(self._chunks.tolist(), self._logprobs, strict=True):
            backend.forward([Span(ids[:SCORED_FROM], 0, list(range(pages)))], [])
            span = Span(ids[SCORED_FROM:], SCORED_FROM, list(range(pages)))
            backend.forward([span], range(len(exact)))
            for first in range(0, len(exact), backend.logit_rows):
                rows = exact[first : first + backend.logit_rows]
                backend.logits(first, len(rows))
                buffer = backend._head.logits
                logits = torch.frombuffer(buffer.floats(), dtype=torch.float32)
                ours = logits.view(-1, buffer.stride)[: len(rows), : buffer.width].log_softmax(-1)
                divergences.append((rows.exp() * (rows - ours)).sum(-1))
        return torch.cat(divergences).mean().item(), backend.describe()["weight_bytes"]

    def llama_cpp(self, cache: Path, weights: Path) -> float:
        return llama_cpp_divergence(cache, weights, self._chunks, torch.cat(self._logprobs))


def llama_cpp_divergence(
    cache: Path, weights: Path, chunks: torch.Tensor, logprobs: torch.Tensor
) -> float:
    """From these logprobs, which follow each token but the last of the chunks' second halves."""
    size = str(chunks.shape[1])
    with tempfile.NamedTemporaryFile() as base:
        base.writelines(_as_llama_base(chunks, logprobs))
        base.flush()
        command = [llama_program(cache, "perplexity"), "-m", weights, "-t", str(THREADS)]
        command += ["-c", size, "-b", size, "--kl-divergence", "--kl-divergence-base", base.name]
        for _ in range(5):  # it may exit before its log is written
            log = subprocess.check_output(command, stderr=subprocess.STDOUT).decode(
                errors="replace"
            )
            if found := re.search(r"Mean +KLD: +(-?[\d.]+) ", log):
                return float(found[1])
    raise RuntimeError(f"llama-perplexity gave no figure: {log[-1000:]}")


def _as_llama_base(chunks: torch.Tensor, logprobs: torch.Tensor) -> list[bytes]:
    """The tokens, then each row as a scale, a floor and 16 bits for each logprob."""
    vocabulary = logprobs.shape[1]
    parts = [b"_logits_", struct.pack("<3i", chunks.shape[1], vocabulary, len(chunks))]
    parts.append(chunks.int().numpy().tobytes())
    for row in logprobs.numpy():
        floor, scale = row.max() - 16, 16 / 65535
        codes = np.rint(np.clip((row - floor) / scale, 0, 65535)).astype("<u2")
        parts += [struct.pack("<2f", scale, floor), codes.tobytes(), b"\0\0" * (vocabulary % 2)]
    return parts
