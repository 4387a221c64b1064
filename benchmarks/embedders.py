"""The engines that embed texts, and the settings of Treadle's peers."""

import base64
import json
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import PEERS, THREADS, Engine, HttpEngine

Setting = dict[str, Any]
FLAGS = {"fp32": [], "int8": ["--quantization", "int8"]}


class Peer(NamedTuple):
    name: str
    engine: str
    choices: dict[str, tuple[Any, ...]]  # the likeliest comes first


def _onnx(name: str, weights: str) -> Peer:
    choices = {"weights": (weights,), "graph": ("unpadded", "fused", "stock")}
    return Peer(f"ONNX Runtime {name}", "onnx", choices)


def _openvino(name: str, weights: str, *arithmetic: str, **more: tuple[int, ...]) -> Peer:
    choices = {"weights": (weights,), "arithmetic": arithmetic, **more}
    return Peer(f"OpenVINO {name}", "openvino", choices)


def _llama(weights: str) -> Peer:
    return Peer(f"llama.cpp {weights.upper()}", "llama", {"weights": (weights,), "flash": (1, 0)})


# What changes the vectors by much is a row of its own, and not a choice.
RIVALS = {
    "fp32": [
        _onnx("fp32", "fp32"),
        _openvino("fp32", "float", "f32"),
        _openvino("bf16", "float", "bf16"),
        _llama("f32"),
        _llama("f16"),
    ],
    "int8": [
        _onnx("int8 per channel", "channel"),
        _onnx("int8 per tensor", "tensor"),
        _openvino("int8 static", "static", "f32", "bf16"),
        _openvino("int8 dynamic", "dynamic", "f32", group=(128, 32)),
        _llama("q8_0"),
    ],
}
# Streams run side by side and share out the cores. A batch of 0 tokens is one text.
BULK_CHOICES = {"streams": (THREADS, 1), "batch_tokens": (0, 512, 2048)}
QUERY_CHOICES = {"streams": (1,)}


class Passes(NamedTuple):
    seconds: list[float]
    vectors: np.ndarray


class Server(HttpEngine):
    probe = "/v1/embeddings", {"input": "Paris"}

    def __init__(self, model: str, precision: str) -> None:
        serve = [sys.executable, "-m", "treadle.launch_server", "--model-path", model]
        super().__init__(*serve, *FLAGS[precision])

    def embed(self, texts: list[str], passes: int) -> Passes:
        """Each pass is one request, on a connection that stays open, as an SDK's does."""
        seconds, headers = [], {"Content-Type": "application/json"}
        with closing(HTTPConnection(self.client.url.removeprefix("http://"))) as connection:
            for _ in range(passes):
                start = time.perf_counter()
                body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
                connection.request("POST", self.probe[0], body, headers)
                if "data" not in (reply := json.load(connection.getresponse())):
                    raise RuntimeError(f"Treadle refused the texts: {reply}")
                rows = [base64.b64decode(each["embedding"]) for each in reply["data"]]
                vectors = np.frombuffer(b"".join(rows), "<f4").reshape(len(texts), -1)
                seconds.append(time.perf_counter() - start)
        return Passes(seconds, vectors)


class Worker(Engine):
    def __init__(self, engine: str, folder: Path) -> None:
        command = [folder.parent / "venv/bin/python", PEERS / "embedding_worker.py", engine, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def embed(self, setting: Setting, texts: list[str], passes: int) -> Passes:
        job = {"setting": setting, "texts": texts, "passes": passes}
        print(json.dumps(job), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args[2]} failed at {setting}")
        seconds, vectors = json.loads(line)
        return Passes(seconds, np.array(vectors))
