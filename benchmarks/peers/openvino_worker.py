"""Serve prompts on OpenVINO GenAI's continuous batching pipeline, in this process.

It runs in OpenVINO's own environment. It prints a line after its first token, and then answers
each line of JSON on standard input with the seconds taken, those until the first token, and the
tokens generated.
"""

import json
import os
import sys
import time

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
import openvino as ov
import openvino_genai as genai


def greedy(tokens: int) -> genai.GenerationConfig:
    return genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, apply_chat_template=False)


def main(folder: str, kv_type: str, activation_group: str, cache_gb: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = int(cache_gb)
    scheduler.max_num_seqs = 16
    scheduler.max_num_batched_tokens = 256
    scheduler.enable_prefix_caching = True
    plugin = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": activation_group, "KV_CACHE_PRECISION": kv_type}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", plugin)
    pipeline.generate(["The capital of France is"], [greedy(1)])
    print("ready", flush=True)

    request_ids = iter(range(1 << 30))
    for line in sys.stdin:
        job = json.loads(line)
        waiting, running, generated = job["prompts"], [], 0
        start, first_token = time.perf_counter(), None
        while waiting or running:
            while waiting and len(running) < job["streams"]:
                prompt = ov.Tensor(np.array([waiting.pop(0)], np.int64))
                config = greedy(job["output_tokens"])
                running.append(pipeline.add_request(next(request_ids), prompt, config))
            pipeline.step()
            if first_token is None and any(handle.can_read() for handle in running):
                first_token = time.perf_counter() - start
            for handle in [h for h in running if h.get_status() != genai.GenerationStatus.RUNNING]:
                generated += len(handle.read_all()[0].generated_ids)
                running.remove(handle)
        print(json.dumps([time.perf_counter() - start, first_token, generated]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
