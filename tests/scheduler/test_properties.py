"""Random traffic on tiny pools: no page is lost or shared wrongly, and each request ends once."""

import random
from collections import Counter

import pytest

from tests.scheduler.fake_runner import FakeRunner, logprob, repetitive
from tests.scheduler.fake_store import FakeStore
from tests.scheduler.rig import Rig, continuation, request
from treadle.messages import (
    Abort,
    Cancel,
    Continue,
    FlushCache,
    LogprobOptions,
    Pause,
    UpdateWeights,
)
from treadle.scheduler.hybrid_cache import HybridCache
from treadle.scheduler.radix_cache import pages_for
from treadle.units import PAGE_SIZE


class Traffic:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        pages = rng.choice([2, 3, 5, 8, 12, 24])
        budget = rng.choice([1, 2, 5, 17, 64, 1000])
        policy = rng.choice(["fcfs", "lpm"])
        window, slots = rng.choice([0, 0, 1, 16, 17, 40]), rng.choice([0, 0, 0, 0, 1, 2, 3, 6, 20])
        fewest = min(pages, pages_for(window - 1) + 1)
        runner = FakeRunner(
            pages,
            repetitive,
            rng.choice([1, 1, 2, 3]),
            rng.choice([4, 32]),
            runs_ahead=rng.random() < 0.25,
            window=window,
            window_pages=window and fewest + rng.choice([0, 1, 3, 12]),
            state_slots=slots,
        )
        has_tree = policy == "lpm" or rng.random() >= 0.25
        if has_tree and runner.max_steps_in_flight == 1 and seed % 3:
            runner.prompt_store = FakeStore(runner, random.Random(seed))
        self.rig = Rig(
            pages,
            runner,
            max_tokens=budget,
            max_running_requests=min(budget, rng.choice([2, 4, 16])),
            max_queued_requests=rng.choice([None, None, 6]),
            chunked_prefill_size=rng.choice([3, 16, 40, 256]),
            schedule_policy=policy,
            disable_radix_cache=not has_tree,
            speculative_algorithm=rng.choice([None, "NGRAM"]),
        )
        self.context = pages * PAGE_SIZE
        self.stems = [self.tokens(self.context) for _ in range(2)]
        self.requests = {}
        self.calls = []

    def tokens(self, length):
        return [self.random.randrange(11) for _ in range(length)]

    def arrive(self):
        rng = self.random
        length = rng.randint(1, min(self.context, rng.choice([20, 50, 120])))
        prompt = rng.choice(self.stems)[: rng.choice([length, rng.randint(0, length)])]
        prompt += self.tokens(length - len(prompt))
        new = rng.randint(0, min(60, self.context - length))
        self.stems.append(prompt + continuation(prompt, new, repetitive))  # for a next turn
        fields = {
            "sampling": {
                "stop_token_ids": rng.choice([[], [], [9], [3, 10]]),
                "min_new_tokens": rng.choice([0, new // 2]),
            },
            "logprobs": rng.choice(
                [None, LogprobOptions(), LogprobOptions(prompt_start=rng.randint(1, length))]
            ),
            "stream": rng.random() < 0.5,
            "priority": rng.choice([0, 0, 1, -1]),
            "cache_salt": rng.choice(["", "", "", "salt"]),
        }
        keys = [f"r{len(self.requests) + i}" for i in range(rng.choice([1, 1, 3]))]
        fields["call"] = keys[0] if len(keys) > 1 else ""
        for key in keys:
            self.requests[key] = request(key, prompt, new, rid=keys[0], **fields)
            if rng.random() < 0.05:
                self.rig.runner.fail_at[key] = rng.randrange(length + new)
            if rng.random() < 0.05:
                self.rig.runner.compiling.add(key)
        self.rig.submit(*(self.requests[key] for key in keys))

    def disturb(self):
        rng = self.random
        key = rng.choice(list(self.requests)[-10:])
        if rng.random() < 0.4:
            self.rig.send(Cancel([key]))
            return
        call = rng.choice(
            [
                Abort(rid=key),
                Pause(mode=rng.choice(["abort", "retract", "retract", "in_place", "in_place"])),
                FlushCache(),
                UpdateWeights(model_path=rng.choice(["missing", f"weights-{len(self.calls)}"])),
            ]
        )
        self.send_call(call)

    def send_call(self, call):
        call.call_id = len(self.calls)
        self.calls.append(call)
        self.rig.send(call)

    def run(self):
        self.arrive()
        for _ in range(200):
            if self.random.random() < 0.07:
                self.arrive()
            if self.random.random() < 0.06:
                self.disturb()
            if self.random.random() < 0.2:
                self.send_call(Continue())
                self.rig.runner.compiling.clear()
            self.rig.turn()
            check_pages(self.rig.scheduler)
        self.send_call(Continue())
        self.rig.runner.compiling.clear()
        self.rig.run()
        self.rig.turn(4)  # the steps still in flight
        check_pages(self.rig.scheduler)


def check_pages(scheduler):
    """Each page is in exactly one place, and the lock counts are true."""
    cache, running = scheduler._cache, scheduler._batcher.running
    nodes = list(cache.root.children.values())
    for node in nodes:
        nodes += node.children.values()
    private = [page for sequence in running for page in sequence.pages[sequence.node.depth :]]
    check_partition(cache.pool, [node.page for node in nodes], private)
    holders = Counter(page for s in running for page in s.pages[: s.node.depth])
    assert all(node.locks == holders[node.page] for node in nodes)
    assert set(cache._evictable) == {node for node in nodes if not node.locks}
    if isinstance(cache, HybridCache):
        check_side_pool(
            cache.windows, nodes, [p for s in running for p in s.window_pages if p >= 0]
        )
        check_side_pool(cache.states, nodes, [slot for s in running for slot in s.slots])
        for sequence in running:
            passed = max(0, sequence.computed // PAGE_SIZE - cache.windows.span)
            assert set(sequence.window_pages[:passed]) <= {-1}
        assert cache._points._replies.total() == len(running) + len(scheduler._queue)


def check_side_pool(side, nodes, held):
    assert side._locks == Counter(held)
    assert side._nodes == {item: node for node, item in side._items.items()}
    assert set(side._items) <= set(nodes) and side._kept <= set(side._nodes)
    assert sorted([*side._passed, *side._recent]) == sorted(set(side._nodes) - set(held))
    check_partition(side._pool, list(side._nodes), list(set(held) - set(side._nodes)))


def check_partition(pool, cached, private):
    free = pool._returned + list(range(pool._first_unused, pool.size))
    assert sorted(cached + private + free) == list(range(pool.size))


def check_reply(sent, reply):
    prompt, sampling = sent.input_ids, sent.sampling
    expected = continuation(prompt, sampling.max_new_tokens, repetitive)
    stops = [i for i, token in enumerate(expected) if token in sampling.stop_token_ids]
    stop = next((i for i in stops if i >= sampling.min_new_tokens), None)
    expected = expected if stop is None else expected[: stop + 1]
    assert reply.token_ids == expected[: len(reply.token_ids)]
    assert reply.cached_tokens <= len(prompt)
    tokens = prompt + reply.token_ids
    if sent.logprobs:
        assert reply.logprobs == [logprob(tokens, p) for p in range(len(prompt), len(tokens))]
    if reply.finish.type == "abort":
        return
    assert reply.token_ids == expected
    assert reply.finish.type == ("length" if stop is None else "stop")
    start = (sent.logprobs and sent.logprobs.prompt_start) or len(prompt)
    assert reply.prompt_logprobs == [logprob(prompt, p) for p in range(start, len(prompt))]


def check_budgets(traffic):
    args = traffic.rig.args
    for step in traffic.rig.runner.steps:
        assert len(step) <= args.max_running_requests
        assert sum(w.end - w.start + w.drafted for w in step) <= args.max_tokens
        in_prompts = (min(w.end, len(traffic.requests[w.key].input_ids)) - w.start for w in step)
        assert sum(max(0, tokens) for tokens in in_prompts) <= args.chunked_prefill_size


@pytest.mark.parametrize("first_seed", [0, 100])
def test_random_traffic(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed)
        traffic = Traffic(seed)
        rig = traffic.rig
        try:
            traffic.run()
            assert not rig.runner.known
            assert len(rig.control_replies) == len(traffic.calls)
            check_budgets(traffic)
            rig.run(request("whole pool", traffic.tokens(traffic.context - 1), 1))
            assert rig["whole pool"].finish.type == "length"
        finally:
            rig.close()
        for key, sent in traffic.requests.items():
            reply = rig[key]
            check_reply(sent, reply)
            seen[reply.finish.type, reply.finish.status] += 1
            seen["cached", bool(rig.runner.window_memory), bool(rig.runner.states)] += (
                reply.cached_tokens
            )
            if stats := reply.stats:
                seen["preempted while scored"] += stats.retractions and len(reply.prompt_logprobs)
                seen["accepted"] += stats.accepted_tokens
                seen["rejected"] += stats.drafted_tokens - stats.accepted_tokens
    assert len(seen) == 12 and all(seen.values()), seen
