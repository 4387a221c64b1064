"""Real embedders through the converter and llama-quantize, against llama.cpp on the same file."""

import shutil

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.embeddings import mean_cosine
from benchmarks.engines import HttpEngine, llama_program
from tests.models.encoders import pooled
from tests.models.gguf.converted_embedders import published
from tests.models.scoring import load
from tests.producers.slow_llama_cpp import PEERS, SOURCE, quantized, run
from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.workloads import corpus_text
from treadle.text.tokenizer import Tokenizer

TEXTS = [corpus_text()[3000 * at : 3070 * at] for at in range(1, 10)]
TEXTS += ["Wie viele Menschen leben in Zürich?", "東京の人口は何人ですか。", "Сколько это стоит?"]


class LlamaServer(HttpEngine):
    probe = "/v1/embeddings", {"input": "Paris"}


@pytest.fixture(
    scope="module", params=["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"]
)
def converted(request, tmp_path_factory):
    """The converter's file, the original's tokenizer and its vectors."""
    folder = tmp_path_factory.mktemp("embedder")
    shutil.copytree(published(request.param), folder, dirs_exist_ok=True)
    # The converter does not know XLM-R with its head for masked words.
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    path = folder / "model.gguf"
    converter = PEERS / "producers/bin/python", SOURCE / "convert_hf_to_gguf.py"
    run(*converter, folder, "--outfile", path, "--outtype", "f32")
    model = SentenceTransformer(str(folder))
    yield path, model.tokenizer, model.encode(TEXTS)
    shutil.rmtree(folder)


@pytest.mark.parametrize("kind", ["F32", "Q8_0", "Q4_K_M"])
def test_as_near_to_the_original_as_llama_cpp(converted, kind):
    source, original, expected = converted
    path = source if kind == "F32" else quantized(source, kind)
    ids = list(map(Tokenizer(fetch_metadata(str(path))).encode, TEXTS))
    assert ids == original(TEXTS)["input_ids"]
    ours = mean_cosine(pooled(load(path), ids), expected)
    flags = "--embeddings", "--pooling", "mean", "--offline", "--no-ui"
    with LlamaServer(llama_program(PEERS, "server"), "-m", path, *flags) as server:
        reply = server.post("/v1/embeddings", {"input": TEXTS})
    theirs = mean_cosine(np.array([each["embedding"] for each in reply["data"]]), expected)
    print(f"\n{kind}: cosine to the original {ours:.6f}, llama.cpp {theirs:.6f}")
    assert 1 - ours < 1.2 * (1 - theirs) + 1e-6
