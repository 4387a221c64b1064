"""The tokenizer manager and the detokenizer on real sockets, with the test as the scheduler."""

import asyncio
import json
import re
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from tests.servers import PATIENCE
from tests.text.sentencepiece import write_sentencepiece_tokenizer
from tests.tiny_model import CONFIG
from treadle import limits
from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.errors import EngineError, RequestError
from treadle.frontend import call_size
from treadle.frontend.detokenizer_manager import DetokenizerManager
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.results import GenerateCall, GenerateRequest
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.ipc import Receiver
from treadle.messages import Cancel, Finish, GetLoad, Opened, Output, StepOutput, ToScheduler

LENGTH = Finish("length")


class Recording(TokenizerManager):
    def __init__(self, *args):
        super().__init__(*args)
        self.ended = []

    def on_request_finished(self, sequence):
        self.ended.append((sequence.request.rid, sequence.finish.type))


class Rig:
    def __init__(self, stack, args, manager_class, detokenizer_class):
        ports = PortArgs.init_new(args)
        stack.callback(shutil.rmtree, ports.directory)
        self.inbox = stack.enter_context(
            closing(Receiver(ports.scheduler_input_ipc_name, ToScheduler))
        )
        self.manager = stack.enter_context(closing(manager_class(args, ports)))
        self.detokenizer = stack.enter_context(closing(detokenizer_class(args, ports)))

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while not (value := condition()):
                await asyncio.sleep(0.001)
        return value

    async def next_message(self):
        [message] = await self.until(lambda: self.inbox.receive(0))
        return message

    async def start(self, text="the cat", *, refusal=None, stream=True, input_ids=None, **params):
        text = None if input_ids else text
        request = GenerateInput(
            text=text, input_ids=input_ids, sampling_params=params, rid="r", stream=stream
        )
        submitted = asyncio.create_task(self.manager.submit([request]))
        self.requests = (await self.next_message()).requests
        opened = [
            Opened(r.key, r.rid, r.reply_to, 1, r.input_ids, r.text, call=r.call)
            for r in self.requests
        ]
        outputs = [Output(key=r.key, finish=refusal) for r in self.requests]
        self.detokenizer._handle_step(StepOutput(outputs, opened))
        return await submitted

    def say(self, text, finish=None, index=0):
        """One step for each token."""
        ids = self.manager.tokenizer.encode(text, add_special_tokens=False)
        for count, token_id in enumerate(ids, 1):
            output = Output(key=self.requests[index].key, token_ids=[token_id])
            output.finish = finish if count == len(ids) else None
            self.detokenizer._handle_step(StepOutput([output]))
        return ids


@pytest.fixture
def run(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    config = CONFIG | {"vocab_size": 300, "eos_token_id": 7, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    generation = {"eos_token_id": [5, 6], "temperature": 0.5, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))

    def run(script, manager_class=Recording, detokenizer_class=DetokenizerManager, **flags):
        async def main():
            with ExitStack() as stack:
                args = ServerArgs(str(tmp_path), **flags)
                await script(Rig(stack, args, manager_class, detokenizer_class))

        asyncio.run(main())

    return run


def test_defaults_come_from_the_model_and_every_eos_id_stops(run):
    async def script(rig):
        await rig.start(top_k=None, stop_token_ids=[9])
        sampling = rig.requests[0].sampling
        assert (sampling.temperature, sampling.top_k) == (0.5, 20)
        assert sorted(sampling.stop_token_ids) == [2, 5, 6, 7, 9]
        await rig.start(top_k=2**31, temperature=1e-9, ignore_eos=True, max_new_tokens=10**30)
        sampling = rig.requests[0].sampling
        assert (sampling.temperature, sampling.top_k, sampling.stop_token_ids) == (0, 0, [])
        assert sampling.max_new_tokens == 64 - len(rig.requests[0].input_ids)

    async def without_defaults(rig):
        await rig.start()
        sampling = rig.requests[0].sampling
        assert (sampling.temperature, sampling.top_k) == (1, 0)
        assert sorted(sampling.stop_token_ids) == [2, 5, 6, 7]

    run(script)
    run(without_defaults, sampling_defaults="openai")


def test_seed_is_not_looked_at_beside_sampling_seed(run):
    async def script(rig):
        await rig.start(seed="any", sampling_seed=3)
        assert rig.requests[0].sampling.seed == 3
        with pytest.raises(RequestError, match=r"^seed must be an integer"):
            await rig.manager.submit([GenerateInput(text="a", sampling_params={"seed": "any"})])

    run(script)


def test_truncation_keeps_the_first_token_and_the_end(run):
    async def script(rig):
        await rig.start(input_ids=list(range(100)), max_new_tokens=4)
        assert rig.requests[0].input_ids == [0, *range(41, 100)]
        assert rig.requests[0].sampling.max_new_tokens == 4
        await rig.start("cat " * 100_000 + "the sat", max_new_tokens=4)
        assert rig.requests[0].input_ids == rig.manager.tokenizer.encode("cat " * 57 + "the sat")

    run(script, allow_auto_truncate=True)


def test_a_slow_reader_gets_one_merged_output(run):
    async def script(rig):
        generation = await rig.start()
        ids = rig.say("the cat sat " * 50, LENGTH)
        await rig.until(lambda: rig.manager.ended)
        [(index, output)] = [item async for item in generation]
        assert (index, output.token_ids, output.finish) == (0, ids, LENGTH)
        assert output.text == " " + "the cat sat " * 50

    run(script)


def test_stream_interval_gathers_tokens(run):
    async def script(rig):
        generation = await rig.start(stream_interval=3)
        reading = asyncio.create_task(anext(generation))
        rig.say("the cat")
        await rig.until(lambda: generation.sequences[0].completion_tokens == 2)
        await asyncio.sleep(0)
        assert not reading.done()
        rig.say("sat")
        assert (await reading)[1].text == " the cat sat"

    run(script)


def test_leaving_cancels_what_still_runs_and_ends_it_once(run):
    async def script(rig):
        async with await rig.start(n=3) as generation:
            rig.say("cat", LENGTH, index=1)
            assert (await anext(generation))[0] == 1
        assert await rig.next_message() == Cancel([rig.requests[0].key, rig.requests[2].key])
        rig.say("the cat", Finish("abort"), index=0)  # the scheduler's own ending comes late
        generation = await rig.start()
        rig.say("cat", LENGTH)
        await generation.collect()
        assert [how for _, how in rig.manager.ended] == ["length", "abort", "abort", "length"]

    run(script)


def test_a_caller_that_leaves_before_admission_cancels(run):
    async def script(rig):
        submitted = asyncio.create_task(rig.manager.submit([GenerateInput(text="cat")]))
        [request] = (await rig.next_message()).requests
        submitted.cancel()
        assert await rig.next_message() == Cancel([request.key])

    run(script)


def test_a_stop_string_ends_the_request_and_tells_the_scheduler(run):
    async def script(rig):
        generation = await rig.start(stop="t sa")
        ids = rig.say("the cat sat the cat", LENGTH)
        assert await rig.next_message() == Cancel([rig.requests[0].key])
        [output] = await generation.collect()
        assert (output.text, output.token_ids) == (" the ca", ids[:3])
        assert output.finish == Finish("stop", matched="t sa")
        assert generation.sequences[0].completion_tokens == 3

    run(script)


def test_a_stop_regex_that_backtracks_fails_alone(run):
    async def script(rig):
        generation = await rig.start(stop_regex=r"(a|aa)+$(?<!a)")
        rig.say("a" * 60, LENGTH)
        with pytest.raises(RequestError, match="stop_regex takes too long"):
            await generation.collect()

    run(script)


def test_the_replies_to_a_call_share_the_time_for_stop_regex(run):
    async def script(rig):
        await rig.start(stop_regex=r"(a|aa)+$(?<!a)", n=2)
        slow, beside = rig.requests
        other = await rig.start(stop_regex="t")
        [own] = rig.requests
        rig.requests = [slow, beside, own]
        rig.say("a" * 60)
        for index in (1, 2):
            rig.say("cat", index=index)
        assert (await other.collect())[0].text == " ca"
        assert [how for _, how in rig.manager.ended] == ["abort", "abort", "stop"]

    run(script)


async def sent(rig, inputs):
    """The requests as the scheduler gets them."""
    submitted = asyncio.create_task(rig.manager.submit(inputs))
    await rig.until(lambda: submitted.done() or rig.manager._open)
    if submitted.done():
        submitted.result()
    requests = (await rig.next_message()).requests
    submitted.cancel()
    await rig.next_message()
    return requests


def test_what_prompts_share_reaches_the_scheduler_once(run):
    async def script(rig):
        params = {"logit_bias": dict.fromkeys(range(300), 1), "stop": ["a" * 1000] * 200, "n": 2}
        inputs = [GenerateInput(text="cat", sampling_params=params, priority=i) for i in range(400)]
        *most, last = await sent(rig, [*inputs, GenerateInput(text="sat")])
        assert len({(id(r.text), id(r.sampling.logit_bias)) for r in most}) == 1
        assert len({id(r.input_ids) for r in most}) == 400
        assert len({r.sampling.seed for r in most}) == 800
        assert (most[-1].text.stop, most[-1].priority) == (params["stop"], 399)
        assert most[-1].sampling.logit_bias == params["logit_bias"]
        assert (last.text.stop, last.sampling.logit_bias, last.call) == ([], {}, most[0].call)

    run(script)


def test_settings_that_a_subclass_edits_in_place_are_not_shared(run):
    class Editing(TokenizerManager):
        async def prepare_request(self, request):
            request.sampling_params["custom_params"]["text"] = request.text
            return request

    async def script(rig):
        params = {"custom_params": {}}
        requests = await sent(rig, [GenerateInput(text=t, sampling_params=params) for t in "aab"])
        assert [r.custom_params["text"] for r in requests] == list("aab")

    run(script, manager_class=Editing)


def test_output_logprobs_are_charged_first_and_open_replies_share_the_rest(run, monkeypatch):
    async def script(rig):
        async def lengths(top, **params):
            asked = {"return_logprob": True, "top_logprobs_num": top, "sampling_params": params}
            requests = await sent(rig, [GenerateInput(input_ids=[9], **asked)])
            return [request.sampling.max_new_tokens for request in requests]

        assert await lengths(10, n=2, max_new_tokens=20) == [20, 20]
        assert await lengths(0, n=2) == await lengths(3, n=2) == [63, 63]
        assert await lengths(10, n=2) == await lengths(10, n=2, max_new_tokens=99) == [20, 20]
        for params in (
            {"n": 2, "max_new_tokens": 21},
            {"max_new_tokens": 99, "ignore_eos": True},
            {"min_new_tokens": 41},
            {"n": 6},
        ):
            with pytest.raises(RequestError, match="top_logprobs_num comes to more than 400"):
                await lengths(10, **params)

    monkeypatch.setattr(limits, "MAX_OUTPUT_LOGPROBS", 400)
    monkeypatch.setattr(call_size, "_LEAST_OPEN_TOKENS", 8)
    run(script)


def test_each_reply_is_charged_for_its_logit_bias(run, monkeypatch):
    async def script(rig):
        params = {"logit_bias": dict.fromkeys(range(10), 1), "n": 5}
        prompt = GenerateInput(text="cat", sampling_params=params)
        assert len(await sent(rig, [prompt] * 2)) == 10
        with pytest.raises(RequestError, match="logit_bias comes to more than 100 entries"):
            await sent(rig, [prompt] * 3)

    monkeypatch.setattr(limits, "MAX_CALL_BIASES", 100)
    run(script)


def test_refusals_and_failures_raise(run):
    async def script(rig):
        with pytest.raises(RequestError, match="full") as refusal:
            await rig.start(n=2, refusal=Finish("abort", message="full", status=503))
        assert refusal.value.status == 503
        generation = await rig.start()
        call = asyncio.create_task(rig.manager.control(GetLoad()))
        await rig.next_message()
        rig.manager.fail_all("it died", final=True)
        for waiting in (generation.collect(), call, rig.manager.submit([GenerateInput(text="a")])):
            with pytest.raises(EngineError, match="it died"):
                await waiting
        assert len(rig.manager.ended) == 3

    run(script)


def test_one_bad_prompt_keeps_its_whole_call_from_the_scheduler(run):
    async def script(rig):
        good = GenerateInput(text="cat")
        many = GenerateInput(text="cat", sampling_params={"n": limits.MAX_N})
        odd = GenerateInput(text="cat", sampling_params={"custom_params": {"a": object()}})
        heavy = replace(many, sampling_params={"n": 100, "custom_params": {"a": "b" * 2**20}})
        scored = replace(many, text="cat " * 50, return_logprob=True, logprob_start_len=0)
        named = replace(many, user="a" * 2**18)
        patterns = [
            replace(good, sampling_params={"stop_regex": [f"{i}.{j}" for j in range(16)]})
            for i in range(65)
        ]
        for inputs, reason in (
            ([named], "bytes of token ids and settings"),
            (patterns, "1024 different patterns"),
            ([good, GenerateInput(input_ids=[300])], "input_ids holds 300"),
            ([good, odd], "custom_params must hold plain data"),
            ([many] * 65, "16384 replies"),
            ([heavy], "custom_params comes to more than"),
            ([replace(scored, top_logprobs_num=200)] * 2, "prompt logprobs"),
        ):
            with pytest.raises(RequestError, match=reason):
                await rig.manager.submit(inputs)
        await rig.start("sat \ud83d", stop="\udc00")
        assert rig.manager.tokenizer.decode(rig.requests[0].input_ids) == "sat \ufffd"

    run(script)


def test_a_caller_in_the_process_may_send_a_larger_batch(run):
    async def script(rig):
        size = limits.MAX_SEQUENCES + 1
        call = GenerateCall(GenerateRequest(input_ids=[[7]] * size), bounded=False)
        submitted = asyncio.create_task(call.submit(rig.manager))
        assert len((await rig.next_message()).requests) == size
        submitted.cancel()

    run(script)


def test_a_subclass_screens_text_and_ids(run):
    class Screening(TokenizerManager):
        async def prepare_request(self, request):
            if "sat" in self.prompt_text(request):
                raise RequestError("no sitting", status=403)
            return request

    async def script(rig):
        ids = rig.manager.tokenizer.encode("the cat sat")
        for request in (GenerateInput(text="the cat sat"), GenerateInput(input_ids=ids)):
            with pytest.raises(RequestError, match="no sitting"):
                await rig.manager.submit([request])
        await rig.start("the cat")

    run(script, manager_class=Screening)


class Redacting(DetokenizerManager):
    def hold_back(self, request, text):
        return len(re.search(r"\S*\Z", text)[0])

    def transform_text(self, request, text):
        if "éé" in text:
            raise KeyError("a bug in the subclass")
        return re.sub(r"\d{4}", "####", text)


def test_a_subclass_redacts_across_tokens_and_its_bug_fails_one_request(run):
    async def script(rig):
        broken = await rig.start()
        rig.say("éé the cat")
        await rig.next_message()
        with pytest.raises(RequestError, match="detokenizing failed"):
            await broken.collect()
        generation = await rig.start()
        rig.say("the 1234 cat 5678", LENGTH)
        assert (await generation.collect())[0].text == " the #### cat ####"

    run(script, detokenizer_class=Redacting)
