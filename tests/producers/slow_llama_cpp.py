"""Files from llama.cpp's converter and llama-quantize, against llama.cpp on the same file."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.engines import llama_program
from benchmarks.quality import Reference, llama_cpp_divergence
from tests.models.families import LONG_PROMPT, VOCABULARY, reference_logprobs, write_model
from tests.models.gguf.converted import GGUF_CONFIGS, convert
from tests.models.scoring import load, score
from tests.models.test_dry_run import OPTIONS, check
from tests.models.test_quantized import write_mxfp4_experts
from tests.models.test_shards import run_ranks
from tests.servers import REAL_MODEL
from treadle.checkpoint.model_files import fetch_metadata, fetch_weights
from treadle.cli.workloads import corpus_text
from treadle.text.tokenizer import Tokenizer

PEERS = Path(os.environ["TREADLE_PEERS"])
SOURCE = PEERS / "llama-source/src"  # older than CI's converter, whose files its tools cannot load
IDS, ALL_IDS = [1, *LONG_PROMPT[:255]], range(VOCABULARY)
# Q1_0 cannot hold SmolLM2's widths.
FILE_TYPES = """
Q2_0 TQ1_0 TQ2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_M Q2_K IQ3_XXS IQ3_S Q3_K_M IQ4_NL IQ4_XS
Q4_0 Q4_1 Q4_K_M Q5_0 Q5_1 Q5_K_M Q6_K Q8_0
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def quantized(source, kind, *flags):
    target = source.with_name(f"{source.stem}-{kind}.gguf")
    run(llama_program(PEERS, "quantize"), *flags, source, target, kind)
    return target


def divergence(exact, found):
    return (np.exp(exact) * (exact - found)).sum(axis=1).mean()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name, config in GGUF_CONFIGS.items():
        write_model(root / name, config)
    write_mxfp4_experts(root / "gpt_oss")
    # llama.cpp looks for Phi's own tokens in a model of that name.
    jobs = [(root / name, root / f"{name}.gguf", "--model-name", "tiny") for name in GGUF_CONFIGS]
    convert(jobs, SOURCE)
    return root


@pytest.mark.parametrize("name", GGUF_CONFIGS)
def test_every_family(converted, name):
    source = converted / f"{name}.gguf"
    found = score(load(source, backend="torch"), IDS, ALL_IDS)
    assert np.abs(found - reference_logprobs(converted / name, IDS)).max() < 1e-3
    for kind in ("Q4_K_M", "IQ4_XS"):
        path = quantized(source, kind, "--allow-requantize")
        exact = score(load(path, backend="torch"), IDS, ALL_IDS)
        ours = divergence(exact, run_ranks(path, 2, 1, IDS)[0])
        theirs = llama_cpp_divergence(PEERS, path, torch.tensor([IDS]), torch.tensor(exact[128:]))
        print(
            f"\n{name} {kind}: KL from the file's exact weights {ours:.5f}, llama.cpp {theirs:.5f}"
        )
        # The file's own error is some tens of times as large.
        assert ours < 0.002 and theirs < 0.003
        check(path, [(1, 1), (2, 1)], OPTIONS[:1])


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The converter's file, an importance matrix, and the fp32 model's logprobs."""
    folder = tmp_path_factory.mktemp("smollm2")
    source, matrix, text = (folder / name for name in ("model.gguf", "imatrix.gguf", "text"))
    converter = PEERS / "producers/bin/python", SOURCE / "convert_hf_to_gguf.py"
    run(*converter, fetch_weights(REAL_MODEL)[0].parent, "--outfile", source, "--outtype", "bf16")
    text.write_text(corpus_text()[-12_000:])
    run(llama_program(PEERS, "imatrix"), "-m", source, "-f", text, "-o", matrix, "--chunks", 4)
    return source, matrix, Reference(REAL_MODEL, 1)


def test_the_converters_tokenizer(smollm2):
    ours, original = (Tokenizer(fetch_metadata(str(model))) for model in (smollm2[0], REAL_MODEL))
    assert ours.encode(corpus_text()[:50_000]) == original.encode(corpus_text()[:50_000])


@pytest.mark.parametrize("kind", FILE_TYPES.split())
def test_every_file_type_on_real_weights(smollm2, kind):
    source, matrix, reference = smollm2
    path = quantized(source, kind, "--imatrix", matrix)
    (ours, size), theirs = reference.treadle(path, None), reference.llama_cpp(PEERS, path)
    share = size / path.stat().st_size
    print(f"\n{kind}: KL {ours:.4f}, llama.cpp {theirs:.4f}; {share:.2f} of the file")
    path.unlink()
    assert 0.3 * theirs < ours < 1.05 * theirs
