"""A request's life: how it is queued, reported and ended."""

import logging
import threading

import pytest

from tests.scheduler.rig import continuation, request, text
from treadle.errors import RequestError
from treadle.messages import Abort, Cancel, Finish, Grammar, TextOptions
from treadle.scheduler.scheduler import Scheduler

GRAMMAR = {"grammar": Grammar("any")}


@pytest.mark.parametrize(("minimum", "length"), [(0, 3), (2, 3), (3, 10)])
def test_stop_ids_wait_for_min_new_tokens(rig, minimum, length):
    prompt = text(5)
    tokens = continuation(prompt, 10)
    rig.run(request("a", prompt, 10, {"stop_token_ids": [tokens[2]], "min_new_tokens": minimum}))
    assert rig["a"].token_ids == tokens[:length]
    assert rig["a"].finish == (Finish("stop", tokens[2]) if length == 3 else Finish("length"))


def test_a_request_cannot_outgrow_the_pool(make_rig):
    rig = make_rig(2)
    rig.run(request("grows", text(30), 100), request("large", text(33)), request("empty", []))
    assert (len(rig["grows"].token_ids), rig["grows"].finish.type) == (3, "length")
    assert rig["large"].finish.status == rig["empty"].finish.status == 400


def test_a_failed_request_harms_no_other(rig):
    prompt = text(40)
    rig.runner.fail_at["bad"] = 20
    rig.run(request("bad", prompt), request("good", prompt))
    assert rig["bad"].finish == Finish("abort", message="the logits are not finite", status=500)
    assert rig["good"].token_ids == continuation(prompt, 4)


def test_a_compiling_grammar_holds_up_nobody(rig):
    rig.runner.compiling |= {"slow", "bad"}
    rig.runner.grammar_ends_at["slow"] = 7
    rig.submit(request("slow", text(5), 9, GRAMMAR), request("bad", text(5), 9, GRAMMAR))
    rig.submit(request("plain", text(5), 2))
    rig.turn(2)
    assert rig.start_order() == ["plain"] and rig.load().queued_requests == 2
    rig.runner.bad_grammars.add("bad")
    rig.runner.compiling.clear()
    rig.run()
    assert (len(rig["slow"].token_ids), rig["slow"].finish) == (2, Finish("stop"))
    assert rig["bad"].finish == Finish("abort", message="the grammar is too large", status=400)


def test_cancelling_frees_everything_at_once_in_each_state(make_rig):
    rig = make_rig(max_running_requests=2, chunked_prefill_size=32)
    rig.runner.compiling.add("compiling")
    lengths = {"decoding": 5, "prefilling": 500, "queued": 500, "compiling": 5}
    rig.submit(*(request(key, text(length), 100) for key, length in lengths.items()))
    rig.turn(2)
    load = rig.load()
    assert (load.running_requests, load.queued_requests, load.queued_tokens) == (2, 2, 500)
    assert load.used_tokens == 16 + 512 and load.generation_throughput > 0
    rig.send(Cancel([*lengths, "decoding", "unknown"]))
    load = rig.load()
    assert (load.running_requests, load.queued_requests, load.queued_tokens) == (0, 0, 0)
    assert load.used_tokens == rig.load().generation_throughput == 0
    assert {rig[key].finish for key in lengths} == {Finish("abort", message="cancelled")}
    assert len(rig["decoding"].token_ids) == 3


def test_abort_matches_the_whole_id(rig):
    rids = {"x": "a1", "y": "a1", "z": "a10"}
    rig.submit(*(request(key, text(5), 100, rid=rid) for key, rid in rids.items()))
    rig.call(Abort(rid=""))
    assert rig.call(Abort(rid="a1")).load.running_requests == 1
    assert [rig.has_ended(key) for key in "xyz"] == [True, True, False]
    rig.call(Abort())
    assert rig.has_ended("z")


def test_a_full_queue_refuses_at_once(make_rig):
    rig = make_rig(max_running_requests=3, max_queued_requests=2)
    rig.run(*(request(str(i), text(5)) for i in range(50)))
    assert [rig[str(i)].finish.status for i in range(50)] == [None] * 5 + [503] * 45
    assert rig["49"].outputs == 1 and "--max-queued-requests 2" in rig["49"].finish.message


@pytest.mark.parametrize(("size", "status"), [(5, None), (6, 503)])
def test_a_batch_is_queued_or_refused_whole(make_rig, size, status):
    rig = make_rig(max_running_requests=3, max_queued_requests=2)
    rig.submit(*(request(str(i), text(5)) for i in range(size)))
    rig.run()
    assert {reply.finish.status for reply in rig.replies.values()} == {status}


@pytest.mark.parametrize(
    ("fields", "messages"),
    [
        ({"stream": True}, 301),
        ({"text": TextOptions(stop=["."])}, 301),
        ({"text": TextOptions(stop_regex=["."])}, 301),
        ({"text": TextOptions()}, 3),
    ],
)
def test_a_step_sends_one_message_and_only_if_it_is_needed(rig, fields, messages):
    rig.run(*(request(key, text(5), 300, **fields) for key in "abc"))
    assert rig.messages == messages
    assert len(rig["c"].token_ids) == 300


def test_an_idle_scheduler_blocks_until_a_message_comes(rig):
    thread = threading.Thread(target=rig.scheduler._turn, args=[None], daemon=True)
    thread.start()
    thread.join(0.1)
    assert thread.is_alive()
    rig.submit(request("a", text(5), 1))
    thread.join(60)
    rig.read(60)
    assert rig.has_ended("a")


def test_log_lines(make_rig, caplog):
    rig, prefix = make_rig(decode_log_interval=10), text(32)
    rig.run(request("warm", prefix))
    with caplog.at_level(logging.INFO, "treadle.scheduler"):
        rig.run(request("a", prefix + text(8), 21))
    prefill, *decodes = caplog.messages
    assert prefill == (
        "Prefill batch, #new-seq: 1, #new-token: 8, #cached-token: 32, token usage: 0.01, "
        "#running-req: 1, #queue-req: 0"
    )
    assert len(decodes) == 2
    assert decodes[0].startswith("Decode batch, #running-req: 1, #token: 48, token usage: 0.01, g")


class TakingTurns(Scheduler):
    def __init__(self, *args):
        super().__init__(*args)
        self.ranked, self.finished = [], []

    def check_request(self, request):
        if request.cache_salt == "banned":
            raise RequestError("no quota left", status=429)

    def rank_request(self, request):
        self.ranked.append(request.cache_salt)
        return self.ranked.count(request.cache_salt)

    def on_finish(self, request, output_ids, finish):
        self.finished.append((request.key, output_ids, finish))


def test_a_subclass_refuses_orders_and_observes(make_rig):
    rig = make_rig(scheduler_class=TakingTurns, max_running_requests=1)
    rig.submit(request("with it", text(5)), request("no", text(5), cache_salt="banned"))
    rig.run(*(request(key, text(5), cache_salt=key[0]) for key in ["a1", "a2", "a3", "b1", "b2"]))
    order = ["a1", "b1", "a2", "b2", "a3"]
    assert rig.start_order() == order
    assert rig.scheduler.finished == [(key, rig[key].token_ids, Finish("length")) for key in order]
    assert rig["no"].finish == rig["with it"].finish == Finish("abort", None, "no quota left", 429)
