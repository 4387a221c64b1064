"""Embeddings: Treadle through HTTP beside ONNX Runtime, OpenVINO and llama.cpp in process.

It sets the peers up, which needs an x86-64 machine with cmake and a compiler. Run nothing else.
"""

import argparse
import multiprocessing
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from benchmarks.embedders import (
    BULK_CHOICES,
    QUERY_CHOICES,
    RIVALS,
    Passes,
    Peer,
    Server,
    Setting,
    Worker,
)
from benchmarks.engines import PEERS, THREADS
from treadle.cli.workloads import corpus_text

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
}
ENGINES = ["onnx", "openvino", "llama"]
SHORTEST, LONGEST = 10, 256
QUERY = "How do I catch several exceptions in one clause?"
QUERY_PASSES = 30
TRIAL_SECONDS = 0.25
REST_SECONDS = 0.05  # for the other engine's threads to stop spinning


class Work(NamedTuple):
    texts: list[str]
    passes: int
    trial: list[str]  # what settings are tried on
    choices: dict[str, tuple[Any, ...]]


class Race(NamedTuple):
    """The seconds of one of a peer's runs, and of Treadle's beside it."""

    ratio: float
    ours: float
    theirs: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--peers", nargs="*", choices=ENGINES, default=ENGINES)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/treadle-peers")
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=1, help="timed runs of each peer")
    return parser.parse_args()


def mixed_work(folder: Path, count: int) -> Work:
    """Passages whose lengths, with the special tokens, are spread evenly."""
    tokenizer, corpus = Tokenizer.from_file(str(folder / "tokenizer.json")), corpus_text()
    tokenizer.no_truncation()
    spans, draw = tokenizer.encode(corpus, add_special_tokens=False).offsets, random.Random(0)
    starts = [at for at, (start, _) in enumerate(spans[:-LONGEST]) if corpus[start - 1] == " "]
    lengths = np.linspace(SHORTEST, LONGEST, count, dtype=int) - 2
    firsts = draw.sample(starts, count)
    texts = [
        corpus[spans[at][0] : spans[at + n - 1][1]] for at, n in zip(firsts, lengths, strict=True)
    ]
    # Neighbours in length, so that a trial's batches need as little padding as the whole's.
    trial = [text for at in (count // 5, 2 * count // 3) for text in texts[at : at + 6 * THREADS]]
    return Work(draw.sample(texts, count), 1, trial, BULK_CHOICES)


def reference_vectors(model: str, texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, device="cpu").encode(texts, batch_size=8)


def mean_cosine(vectors: np.ndarray, reference: np.ndarray) -> float:
    norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(reference, axis=1)
    return np.mean((vectors * reference).sum(axis=1) / norms)


def best_setting(worker: Worker, peer: Peer, work: Work) -> Setting:
    """Each choice is tried in turn, with the others at their best so far."""

    def trial(setting: Setting) -> float:
        worker.embed(setting, work.trial[-THREADS:], 1)
        seconds: list[float] = []
        while sum(seconds) < TRIAL_SECONDS:
            seconds += worker.embed(setting, work.trial, work.passes).seconds
        return statistics.median_low(seconds)

    choices = peer.choices | work.choices
    best = {name: values[0] for name, values in choices.items()}
    least = trial(best)
    for name, values in choices.items():
        for value in values[1:]:
            if (seconds := trial(best | {name: value})) < least:
                best, least = best | {name: value}, seconds
    return best


def timed(embed: Callable[[list[str], int], Passes], work: Work) -> tuple[float, np.ndarray]:
    time.sleep(REST_SECONDS)
    seconds, vectors = embed(work.texts, work.passes)
    return statistics.median(seconds), vectors


def race(
    server: Server, worker: Worker, setting: Setting, work: Work, repeats: int
) -> tuple[Race, np.ndarray]:
    """A host's speed drifts, so each of a peer's runs lies between two of Treadle's."""
    worker.embed(setting, work.texts, 1)  # a peer may compile kernels for each new shape
    ours, theirs = [timed(server.embed, work)[0]], []
    for _ in range(repeats):
        seconds, vectors = timed(partial(worker.embed, setting), work)
        theirs.append(seconds)
        ours.append(timed(server.embed, work)[0])
    beside = map(statistics.geometric_mean, pairwise(ours))
    races = [Race(b / a, a, b) for a, b in zip(beside, theirs, strict=True)]
    return statistics.median_low(races), vectors


def described(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items() if name != "weights")


def print_peer(
    server: Server, peer: Peer, folder: Path, mixed: Work, reference: np.ndarray, repeats: int
) -> None:
    query, count = Work([QUERY], QUERY_PASSES, [QUERY], QUERY_CHOICES), len(mixed.texts)
    with Worker(peer.engine, folder) as worker:
        for_bulk = best_setting(worker, peer, mixed)
        bulk, vectors = race(server, worker, for_bulk, mixed, repeats)
        for_one = best_setting(worker, peer, query)
        one, _ = race(server, worker, for_one, query, repeats)
    print(
        f"  {peer.name}: cosine {mean_cosine(vectors, reference):.5f}\n"
        f"    mixed {count / bulk.ours:7.1f} against {count / bulk.theirs:7.1f} texts/s: "
        f"{bulk.ratio:.2f}x at {described(for_bulk)}\n"
        f"    query {1000 * one.ours:7.2f} against {1000 * one.theirs:7.2f} ms:      "
        f"{one.ratio:.2f}x at {described(for_one)}",
        flush=True,
    )


def print_model(args: argparse.Namespace, name: str) -> None:
    model = MODELS[name]
    subprocess.run([PEERS / "setup_embedders.sh", args.cache, model], check=True)
    folder = args.cache / "embedders" / Path(model).name
    mixed = mixed_work(folder, args.texts)
    # torch's threads must not be there while timing.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        reference = apart.submit(reference_vectors, model, mixed.texts).result()
    engines = [each for each in args.peers if each != "llama" or any(folder.glob("*.gguf"))]
    for precision in args.precisions:
        with Server(model, precision) as server:
            seconds, vectors = timed(server.embed, mixed)
            query_seconds = statistics.median(server.embed([QUERY], QUERY_PASSES).seconds)
            print(
                f"{name} {precision}, Treadle: cosine {mean_cosine(vectors, reference):.5f}; at "
                f"first {args.texts / seconds:.1f} texts/s, and {1000 * query_seconds:.2f} ms",
                flush=True,
            )
            for peer in RIVALS[precision]:
                if peer.engine in engines:
                    print_peer(server, peer, folder, mixed, reference, args.repeats)


def main() -> None:
    args = parse_arguments()
    for name in args.models:
        print_model(args, name)


if __name__ == "__main__":
    main()
