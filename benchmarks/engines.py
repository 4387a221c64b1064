"""Starting Treadle and its peers on loopback, and running a workload on each."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import psutil
import uvloop
from tokenizers import Tokenizer

from treadle.checkpoint.model_files import fetch_metadata
from treadle.cli.http_client import Client
from treadle.cli.measure import measure
from treadle.cli.workloads import PromptSource, Workload, corpus_text

PEERS = Path(__file__).parent / "peers"
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M")}
# Each precision's name in Treadle, llama.cpp and OpenVINO.
PRECISIONS = {
    "int8": (["--quantization", "int8"], "Q8_0", "int8"),
    "int4": (["--quantization", "int4"], "Q4_0", "int4"),
    "16-bit": ([], "F16", "fp16"),
}
THREADS = len(os.sched_getaffinity(0))

Result = dict[str, Any]


def prompt_source(model: str, seed: int) -> PromptSource:
    tokenizer = Tokenizer.from_file(str(fetch_metadata(model) / "tokenizer.json"))
    return PromptSource(tokenizer.encode(corpus_text()).ids, seed)


def gguf_path(cache: Path, model: str, precision: str) -> Path:
    return cache / "gguf" / f"{Path(model).name}-{PRECISIONS[precision][1]}.gguf"


class Engine:
    process: subprocess.Popen[str]
    startup_seconds: float  # from launch to the first token

    def run(self, workload: Workload, source: PromptSource) -> Result:
        raise NotImplementedError

    def peak_megabytes(self) -> int:
        """The sum of each process's own peak, which is at least the peak of their sum."""
        parent, total = psutil.Process(self.process.pid), 0
        for process in (parent, *parent.children(recursive=True)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += int(status.partition("VmHWM:")[2].split()[0]) * 1024
        return total // 10**6

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()


class HttpEngine(Engine):
    def __init__(self, *command: object) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.client = Client(f"http://127.0.0.1:{port}")
        start = time.perf_counter()
        self.process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        uvloop.run(self._wait_for_first_token())
        self.startup_seconds = time.perf_counter() - start

    def run(self, workload: Workload, source: PromptSource) -> Result:
        result = uvloop.run(measure(self.client, None, source, workload))
        if result["failed"] or result["ended_early"]:
            raise RuntimeError(f"not every request of {workload.name} completed: {result}")
        return result

    def post(self, path: str, payload: dict[str, Any] | None = None) -> Any:
        reply = uvloop.run(self.client.request(path, payload))
        if reply.problem:
            raise RuntimeError(reply.problem)
        return json.loads(reply.body)

    async def _wait_for_first_token(self) -> None:
        request = {"prompt": "The capital of France is", "max_tokens": 1}
        for _ in range(30_000):
            if not (await self.client.request("/v1/completions", request)).problem:
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.02)
        self.process.kill()
        raise RuntimeError(f"this did not start: {self.process.args}")


def treadle(model: str | Path, precision: str, *flags: object) -> HttpEngine:
    serve = [sys.executable, "-m", "treadle.launch_server", "--model-path", model]
    return HttpEngine(*serve, *PRECISIONS[precision][0], *flags)


def llama_cpp(cache: Path, model: str, precision: str, *, one_slot: bool = False) -> HttpEngine:
    """Its slots do not share a prefix, so one slot is its best on the prefix workload."""
    flags = "--offline --no-ui --fit off --no-warmup --cache-ram 0 -fa on -no-kvu -b 2048 -ub 128"
    slots = "-np 1 -c 2048" if one_slot else "-np 16 -c 20480"
    program, weights = cache / "llama/bin/llama-server", gguf_path(cache, model, precision)
    return HttpEngine(program, "-m", weights, "-t", THREADS, *flags.split(), *slots.split())


class OpenVino(Engine):
    def __init__(self, cache: Path, model: str, precision: str, activation_group: int) -> None:
        folder = cache / "ov" / f"{Path(model).name}-{PRECISIONS[precision][2]}"
        command = [cache / "ov-run/bin/python", PEERS / "openvino_worker.py", folder]
        start = time.perf_counter()
        self.process = subprocess.Popen(
            [*command, str(activation_group)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self.process.stdout.readline() != "ready\n":
            raise RuntimeError(f"OpenVINO did not start on {folder}")
        self.startup_seconds = time.perf_counter() - start

    def run(self, workload: Workload, source: PromptSource) -> Result:
        job = vars(workload) | {"prompts": source.prompts(workload)}
        print(json.dumps(job), file=self.process.stdin, flush=True)
        seconds, generated = json.loads(self.process.stdout.readline())
        if generated != workload.requests * workload.output_tokens:
            raise RuntimeError(f"OpenVINO generated {generated} tokens on {workload.name}")
        return {"seconds": [seconds]}
