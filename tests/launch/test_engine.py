"""`Engine`, in the process of the tests."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

import treadle
from tests.servers import PATIENCE, is_gone, wait_until
from tests.tiny_model import write_tiny_model
from treadle import ConfigError, Engine, EngineError, ModelError, RequestError
from treadle.limits import MAX_SEQUENCES

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": 8000}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(model_path=tiny_model, threads=1) as engine:
        yield engine


def processes_of(engine):
    children = [child for child in psutil.Process().children() if not is_gone(child)]
    return {c.cmdline()[4]: c for c in children if engine.port_args.directory in c.cmdline()}


def open_requests(engine):
    [state] = engine.get_server_info()["internal_states"]
    return state["running_requests"] + state["queued_requests"]


def test_it_gives_what_the_native_api_gives(engine, tiny_server):
    fields = {"sampling_params": GREEDY, "return_logprob": True}
    ours = engine.generate("The sky is", **fields)
    theirs = tiny_server.post("/generate", {"text": "The sky is", **fields}).json()
    assert (ours["text"], ours["output_ids"]) == (theirs["text"], theirs["output_ids"])
    logprobs = [list(entry) for entry in ours["meta_info"]["output_token_logprobs"]]
    assert logprobs == theirs["meta_info"]["output_token_logprobs"]
    assert ours["meta_info"].keys() == theirs["meta_info"].keys()
    scoring = {"query": "The sky is", "items": [" very", " not"], "label_token_ids": [5, 6]}
    scores = tiny_server.post("/v1/score", scoring).json()["scores"]
    assert engine.score(**scoring) == asyncio.run(engine.async_score(**scoring)) == scores
    assert engine.get_model_info() == tiny_server.get("/model_info").json()


def test_batches_streams_and_token_ids_agree(engine):
    prompts = ["One", "Two and three"]
    texts = [engine.generate(prompt, GREEDY)["text"] for prompt in prompts]
    assert [result["text"] for result in engine.generate(prompts, GREEDY)] == texts
    streamed = {r["index"]: r["text"] for r in engine.generate(prompts, GREEDY, stream=True)}
    assert streamed == dict(enumerate(texts))
    ids = engine.tokenize(prompts[1])
    assert engine.detokenize(ids) == prompts[1]
    assert engine.generate(input_ids=ids, sampling_params=GREEDY)["text"] == texts[1]


def test_a_batch_may_be_larger_than_a_server_would_take(engine):
    count = MAX_SEQUENCES + 1
    results = engine.generate(input_ids=[[9]] * count, sampling_params={"max_new_tokens": 0})
    assert len(results) == count


def test_it_works_from_threads_and_from_one_running_loop_after_another(engine):
    def text():
        return engine.generate("Hi", GREEDY)["text"]

    async def texts():
        stream = await engine.async_generate("Hi", GREEDY, stream=True)
        results = await asyncio.gather(*(engine.async_generate("Hi", GREEDY) for _ in range(3)))
        return {text(), [r async for r in stream][-1]["text"], *(r["text"] for r in results)}

    with ThreadPoolExecutor(4) as pool:
        from_threads = set(pool.map(lambda _: text(), range(8)))
    assert asyncio.run(texts()) == asyncio.run(texts()) == from_threads == {text()}


@pytest.mark.parametrize("stream", [False, True])
def test_an_invalid_request_raises_at_the_call(engine, stream):
    with pytest.raises(ValueError, match="temperature"):
        engine.generate("Hi", {"temperature": -1}, stream=stream)
    with pytest.raises(RequestError, match="prompt"):
        engine.generate(5, stream=stream)
    with pytest.raises(TypeError, match="max_tokens"):
        engine.generate("Hi", max_tokens=5, stream=stream)


def test_requests_end_when_their_caller_gives_up(engine):
    engine.pause_generation()
    try:
        closed, dropped = (engine.generate("Hi", ENDLESS, stream=True) for _ in range(2))
        assert open_requests(engine) == 2
        closed.close()
        del dropped
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(engine.async_generate("Hi", ENDLESS), 0.1))
        wait_until(lambda: open_requests(engine) == 0)
    finally:
        engine.continue_generation()


def test_abort_and_flush(engine):
    engine.pause_generation()
    stream = engine.generate("Hi", ENDLESS, stream=True, rid="mine")
    engine.abort_request("mine")
    engine.continue_generation()
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    prompt = "word " * 50
    engine.generate(prompt, GREEDY)
    assert engine.generate(prompt, GREEDY)["meta_info"]["cached_tokens"]
    assert engine.flush_cache().success
    assert not engine.generate(prompt, GREEDY)["meta_info"]["cached_tokens"]


def test_two_engines_live_side_by_side_and_each_ends_only_its_own(engine, tiny_model, tmp_path):
    async def second_engine():
        with Engine(write_tiny_model(tmp_path, seed=1), threads=1) as other:
            expected = engine.generate("Hi", GREEDY)["text"]
            assert (await other.async_generate("Hi", GREEDY))["text"] != expected
            assert not other.update_weights_from_disk(tmp_path / "missing")[0]
            assert other.update_weights_from_disk(tiny_model)[0]
            assert other.generate("Hi", GREEDY)["text"] == expected
            other.pause_generation()
            waiting = asyncio.create_task(other.async_generate("Hi", GREEDY))
            while not open_requests(other):
                await asyncio.sleep(0.01)
            children = processes_of(other)
        with pytest.raises(EngineError, match="shut down"):
            await waiting
        return other, children

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        other, children = asyncio.run(second_engine())
        assert bystander.poll() is None
    assert len(children) == 2 and all(map(is_gone, children.values()))
    assert not Path(other.port_args.directory).exists()
    other.shutdown()
    with pytest.raises(EngineError, match="shut down"):
        other.generate("Hi")
    assert engine.generate("Hi", GREEDY)["output_ids"]


def test_a_dead_engine_raises_and_frees_its_other_processes(tiny_model):
    with Engine(tiny_model) as engine:
        engine.pause_generation()
        stream = engine.generate("Hi", ENDLESS, stream=True)
        children = processes_of(engine)
        children["detokenizer"].kill()
        for call in (partial(list, stream), partial(engine.generate, "Hi"), engine.flush_cache):
            with pytest.raises(EngineError, match="the detokenizer was killed"):
                call()
        wait_until(lambda: is_gone(children["scheduler"]))


def test_a_forgotten_engine_ends_after_its_last_stream(tiny_model):
    with pytest.warns(UserWarning, match="--port needs a server"):
        engine = Engine(tiny_model, num_prompts=3, port=1234)
    assert engine.server_args.max_running_requests == 3
    children, stream = processes_of(engine), engine.generate("Hi", GREEDY, stream=True)
    del engine
    gc.collect()
    assert len(list(stream)[-1]["output_ids"]) == 6
    del stream
    gc.collect()
    wait_until(lambda: all(map(is_gone, children.values())))


def failing_detokenizer(server_args, port_args):
    raise RuntimeError("no text today")


def test_a_failed_start_raises_and_leaves_nothing(tiny_model, tmp_path):
    lock = threading.Lock()

    class Unsendable(Engine):
        run_detokenizer_process_func = staticmethod(lambda *_: lock.acquire())

    class Failing(Engine):
        run_detokenizer_process_func = failing_detokenizer

    (write_tiny_model(tmp_path) / "model.safetensors").write_bytes(b"cut")
    before = set(psutil.Process().children())
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        Engine(tmp_path)
    with pytest.raises(ConfigError, match="cannot be sent to the detokenizer"):
        Unsendable(tiny_model)
    with pytest.raises(EngineError, match="the detokenizer failed: RuntimeError: no text today"):
        Failing(tiny_model)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"tokenizer_worker_num": 2}, "--tokenizer-worker-num"),
        ({"enable_metrics": True}, "--enable-metrics"),
        ({"api_key": "made-up"}, "--api-key"),
        ({"skip_tokenizer_init": True}, "--skip-tokenizer-init"),
        ({"max_tokens": 1, "tp_size": 2}, "--tp"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(tiny_model, fields, flag):
    with pytest.raises(ConfigError, match=flag) as refusal:
        Engine(tiny_model, **fields)
    assert "\n" not in str(refusal.value)


def test_the_four_attributes_take_classes_that_cannot_be_imported(tiny_model, monkeypatch):
    @dataclass
    class Args(treadle.ServerArgs):
        motto: str = ""

    class Manager(treadle.TokenizerManager):
        async def prepare_request(self, request):
            request.rid = self.server_args.motto
            return request

    class Scheduler(treadle.Scheduler):
        def info(self):
            connections = os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
            return super().info() | {"heard": self.server_args.motto, "connections": connections}

    class Detokenizer(treadle.DetokenizerManager):
        def transform_text(self, request, text):
            return self.server_args.motto

    class Custom(Engine):
        server_args_class = Args
        init_tokenizer_manager_func = staticmethod(
            partial(treadle.init_tokenizer_manager, tokenizer_manager_class=Manager)
        )
        run_scheduler_process_func = staticmethod(
            partial(treadle.run_scheduler_process, scheduler_class=Scheduler)
        )
        run_detokenizer_process_func = staticmethod(
            partial(treadle.run_detokenizer_process, detokenizer_manager_class=Detokenizer)
        )

    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "3")
    with Custom(model_path=tiny_model, motto="go on") as engine:
        result = engine.generate("Hi", GREEDY)
        assert result["text"] == result["meta_info"]["id"] == engine.scheduler_info["heard"]
        assert (result["text"], engine.scheduler_info["connections"]) == ("go on", "3")


def test_an_override_that_forgets_to_return_fails_only_its_request(tiny_model):
    class Manager(treadle.TokenizerManager):
        async def prepare_request(self, request):
            if request.rid != "unprepared":
                return request

    class Detokenizer(treadle.DetokenizerManager):
        def transform_text(self, request, text):
            if request.rid != "untransformed":
                return text

    class Custom(Engine):
        init_tokenizer_manager_func = staticmethod(
            partial(treadle.init_tokenizer_manager, tokenizer_manager_class=Manager)
        )
        run_detokenizer_process_func = staticmethod(
            partial(treadle.run_detokenizer_process, detokenizer_manager_class=Detokenizer)
        )

    with Custom(model_path=tiny_model) as engine:
        with pytest.raises(TypeError, match="prepare_request must return the request"):
            engine.generate("Hi", GREEDY, rid="unprepared")
        engine.pause_generation("in_place")  # so that the two share their steps
        good, bad = (
            engine.generate("Hi", GREEDY, rid=rid, stream=True) for rid in ("good", "untransformed")
        )
        engine.continue_generation()
        with pytest.raises(treadle.RequestError, match="detokenizing failed"):
            list(bad)
        assert list(good)[-1]["text"] == engine.generate("Hi", GREEDY)["text"]


def run_script(script, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_DEVICE_MAX_CONNECTIONS"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=PATIENCE
    )


def test_the_launch_function_returns_four_things_and_cleans_up_at_exit(tiny_model):
    done = run_script(
        "import os, sys, treadle\n"
        "manager, templates, infos, ports = treadle.launch_subprocesses("
        "treadle.ServerArgs(sys.argv[1], max_total_tokens=8192, log_level='warning'))\n"
        "assert isinstance(manager, treadle.TokenizerManager) and manager.port_args is ports\n"
        "assert type(templates).__name__ == 'TemplateManager'\n"
        "assert type(infos) is list and infos[0]['status'] == 'ready'\n"
        "assert infos[0]['max_total_num_tokens'] == 8192\n"
        "assert ports.tokenizer_worker_ipc_name is None\n"
        "assert os.environ['CUDA_DEVICE_MAX_CONNECTIONS'] == '8'\n"
        "assert not {'fastapi', 'torch', 'transformers'} & sys.modules.keys()\n"
        "print(ports.directory)",
        tiny_model,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert not Path(done.stdout.strip()).exists()


def test_a_fork_neither_ends_the_engine_nor_keeps_it_alive(tiny_model):
    done = run_script(
        "import os, signal, sys, time, treadle\n"
        "engine = treadle.Engine(sys.argv[1])\n"
        "if not os.fork(): sys.exit()\n"
        "os.wait()\n"
        "engine.generate('Hi', {'max_new_tokens': 1})\n"
        "if os.fork(): os.kill(os.getpid(), signal.SIGKILL)\n"
        "for _ in range(300):\n"
        "    time.sleep(0.1)\n"
        "    if not os.path.exists(engine.port_args.directory): print('gone'); break\n",
        tiny_model,
    )
    assert done.stdout == "gone\n", done.stderr


def test_launch_server_says_how_to_run_it_beside_an_event_loop(tiny_model):
    async def in_a_notebook():
        treadle.launch_server(treadle.ServerArgs(tiny_model))

    with pytest.raises(ConfigError, match="in a thread"):
        asyncio.run(in_a_notebook())
    done = run_script(
        "import sys, threading, treadle\n"
        "ready, args = threading.Event(), treadle.ServerArgs(sys.argv[1], port=0)\n"
        "serve = lambda: treadle.launch_server(args, launch_callback=ready.set)\n"
        "threading.Thread(target=serve, daemon=True).start()\n"
        "ready.wait()",
        tiny_model,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_the_function_launch_server_is_not_hidden_by_the_module():
    done = run_script(
        "import treadle.launch_server, treadle, inspect\n"
        "assert inspect.isfunction(treadle.launch_server)\n"
        "assert all(getattr(treadle, name).__name__ == name for name in treadle.__all__)"
    )
    assert (done.returncode, done.stderr) == (0, "")
