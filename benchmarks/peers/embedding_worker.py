"""Embed texts with ONNX Runtime, OpenVINO or llama.cpp, in this process.

It runs in the peers' own environment. Each line of JSON on standard input has a setting, texts and
a count of passes. The answer has each pass's seconds, from text to unit vector, and the vectors.
Usage: embedding_worker.py onnx|openvino|llama FOLDER
"""

import ctypes
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

import numpy as np
from tokenizers import Tokenizer

CORES = len(os.sched_getaffinity(0))
LLAMA_TOKENS = 2048


def padded(batch):
    ids, mask = np.zeros((2, len(batch), len(batch[0])), np.int64)
    for row, text in enumerate(batch):
        ids[row, : len(text)], mask[row, : len(text)] = text, 1
    return ids, mask


def summed(rows, mask):
    """The mean, but for a factor that normalizing removes."""
    return np.einsum("btw,bt->bw", rows, mask.astype(np.float32))


def onnx(folder, streams, weights, graph):
    """Like the other two, it returns for each stream a function that pools a batch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES // streams
    session = onnxruntime.InferenceSession(folder / f"{graph}-{weights}.onnx", options)
    names = [each.name for each in session.get_inputs()]

    def pool(batch):
        if graph == "unpadded" and len(batch[0]) != len(batch[-1]):
            return np.concatenate([pool([text]) for text in batch])
        ids, mask = padded(batch)
        return summed(session.run(None, dict(zip(names, (ids, mask), strict=False)))[0], mask)

    return [pool] * streams


def openvino(folder, streams, weights, arithmetic, group=0):
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": CORES,
        "ENABLE_HYPER_THREADING": True,  # else it leaves half of a virtual machine's cores idle
        "INFERENCE_PRECISION_HINT": arithmetic,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group),
    }
    model = openvino.Core().compile_model(folder / f"{weights}.xml", "CPU", options)

    def stream(request):
        def pool(batch):
            ids, mask = padded(batch)
            if streams == 1:
                request.infer([ids, mask], share_inputs=True, share_outputs=True)
            else:
                request.start_async([ids, mask], share_inputs=True)
                request.wait()
            return summed(request.get_output_tensor().data, mask)

        return pool

    return [stream(model.create_infer_request()) for _ in range(streams)]


def llama(folder, streams, weights, flash):
    library = ctypes.CDLL(str(folder.parent / "llama_embed.so"))
    library.open_embedder.restype = ctypes.c_void_p
    path = bytes(folder / f"{weights}.gguf")

    def stream():
        context = ctypes.c_void_p(
            library.open_embedder(path, CORES // streams, LLAMA_TOKENS, flash)
        )
        width = library.width_of(context)

        def pool(batch):
            ids, lengths = np.concatenate(batch, dtype=np.int32), np.int32(list(map(len, batch)))
            out = np.empty((len(batch), width), np.float32)
            if library.embed(context, ids.ctypes, lengths.ctypes, len(batch), out.ctypes):
                raise RuntimeError("llama.cpp failed on a batch")
            return out

        return pool

    return [stream() for _ in range(streams)]


def batches(texts, tokens):
    """Of texts sorted from the longest: as many as fit in so many tokens when padded, or one."""
    at = 0
    while at < len(texts):
        yield (batch := texts[at : at + max(tokens // len(texts[at]), 1)])
        at += len(batch)


class Embedder:
    def __init__(self, engine, folder, **setting):
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._idle = SimpleQueue()
        for pool in engine(folder, **setting):
            self._idle.put(pool)
        streams = setting["streams"]
        self._map = ThreadPoolExecutor(streams).map if streams > 1 else map

    def embed(self, texts, batch_tokens):
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(each) for each in ids])
        pooled = self._map(self._pool, batches([ids[at] for at in order], batch_tokens))
        vectors = np.concatenate(list(pooled))[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _pool(self, batch):
        pool = self._idle.get()
        vectors = pool(batch)
        self._idle.put(pool)
        return vectors


def main(engine, folder):
    engine = {"onnx": onnx, "openvino": openvino, "llama": llama}[engine]
    load = lru_cache(maxsize=2)(Embedder)
    for job in map(json.loads, sys.stdin):
        batch_tokens = job["setting"].pop("batch_tokens", 0)
        embedder, seconds = load(engine, Path(folder), **job["setting"]), []
        for _ in range(job["passes"]):
            start = time.perf_counter()
            vectors = embedder.embed(job["texts"], batch_tokens)
            seconds.append(time.perf_counter() - start)
        print(json.dumps([seconds, vectors.tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
