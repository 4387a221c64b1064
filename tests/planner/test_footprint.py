"""The planner's figure for the processes, against those of a real server."""

import json
from itertools import product

import psutil

from tests.servers import peak_mib, serve
from tests.tiny_model import write_tiny_model
from treadle.args.server_args import ServerArgs
from treadle.models.model_config import load_model_config
from treadle.planner.plan import make_plan
from treadle.units import GIB, MIB

VOCAB_SIZE = 262_144  # Gemma's


def widen_vocabulary(path):
    tokenizer = json.loads(path.read_text())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    pieces = [piece for piece in vocab if len(piece) == 4 and piece.isalpha()][:500]
    for left, right in product(pieces, pieces):
        if len(vocab) < VOCAB_SIZE and left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append(f"{left} {right}" if isinstance(merges[0], str) else [left, right])
    assert len(vocab) == VOCAB_SIZE
    path.write_text(json.dumps(tokenizer))


def test_the_plan_covers_the_processes_of_a_large_vocabulary(tmp_path):
    model = write_tiny_model(tmp_path, vocab_size=VOCAB_SIZE)
    widen_vocabulary(model / "tokenizer.json")
    with serve(model, "--threads", 1) as server:
        body = {"prompt": ["a"] * 32, "max_tokens": 2, "logprobs": 2, "regex": "[a-z]+"}
        assert server.post("/v1/completions", body).status_code == 200
        main = psutil.Process(server.process.pid)
        used = sum(peak_mib(each.pid) for each in (main, *main.children(recursive=True))) * MIB
    memory = make_plan(ServerArgs(model), load_model_config(model), 8 * GIB).memory
    assert memory.processes / 2 < used - memory.weights < memory.processes
