"""Who runs where, and who gets which request, with no process."""

import pytest

from treadle import ConfigError, Engine, ServerArgs, system
from treadle.args.checks import split_address
from treadle.messages import ReplicaState, Sampling, TokenizedRequest
from treadle.planner.ranks import Ranks, local_ranks
from treadle.scheduler.routing import Routing


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"nnodes": 2}, "multiple of --nnodes 2"),
        ({"nnodes": 2, "dp_size": 2}, "gateway"),
        ({"nnodes": 2, "tp_size": 2, "node_rank": 2}, "--node-rank 2 must be below"),
        ({"node_rank": -1}, "--node-rank must be at least 0"),
        ({"dist_init_addr": "a:1"}, "does nothing without --nnodes"),
        ({"load_balance_method": "round_robin"}, "does nothing without --dp-size"),
        *(
            ({"nnodes": 2, "pp_size": 2, "dist_init_addr": address}, "HOST:PORT")
            for address in ("", "a", ":1", "a:0", "a:65536", "::1:5", "http://a:1")
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused(fields, words):
    with pytest.raises(ConfigError, match=words):
        ServerArgs("model", **fields)


def test_what_cannot_be_launched_is_refused_before_loading(tiny_model, monkeypatch):
    with pytest.raises(ConfigError, match="--nnodes needs --dist-init-addr"):
        Engine(tiny_model, tp_size=2, nnodes=2)
    with pytest.raises(ConfigError, match="start other nodes with launch_server"):
        Engine(tiny_model, tp_size=2, nnodes=2, node_rank=1, dist_init_addr="127.0.0.1:1")
    monkeypatch.setattr("treadle.planner.devices._is_installed", lambda name: False)
    with pytest.raises(ConfigError, match=r"pip install '\.\[torch\]'"):
        Engine(tiny_model, pp_size=2)


def test_addresses_as_people_write_them():
    assert split_address(" node-0.svc:5000\n") == ("node-0.svc", 5000)
    assert split_address("tcp://[FD00::1]:80") == ("FD00::1", 80)


@pytest.mark.parametrize(("tp", "pp", "nodes"), [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 3, 2)])
def test_every_rank_is_on_one_node_and_the_deciding_ones_on_node_0(tp, pp, nodes):
    sizes = {"tp_size": tp, "pp_size": pp, "dp_size": 2, "nnodes": nodes}
    dealt = [local_ranks(ServerArgs("model", **sizes, node_rank=n)) for n in range(nodes)]
    assert len(set().union(*dealt)) == sum(map(len, dealt)) == tp * pp * 2
    assert {Ranks(pp_rank=pp - 1, dp_rank=replica) for replica in (0, 1)} <= set(dealt[0])


def test_ranks_share_out_the_numa_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_allowed_cpus", lambda: set(range(8)))
    assert system.numa_share(1, 2, tmp_path) == set(range(8))  # no NUMA is shown
    even, odd = {0, 2, 4, 6}, {1, 3, 5, 7}
    for node, cpus in enumerate([even, odd, {8, 9}, set()]):
        for name in ("cpulist", *(f"cpu{cpu}" for cpu in cpus)):
            (tmp_path / f"sys/devices/system/node/node{node}" / name).mkdir(parents=True)
    for expected in ([even, odd], [even, even | odd, odd], [even] * 8 + [odd] * 8):
        count = len(expected)
        assert [system.numa_share(rank, count, tmp_path) for rank in range(count)] == expected


def routing(**fields):
    limits = {"max_total_tokens": 1024, "max_running_requests": 100}
    return Routing(ServerArgs("model", dp_size=2, **limits | fields))


def send(routing, input_ids, finishes=True, cache_salt=""):
    names = {"key": "k", "rid": "r", "reply_to": "", "cache_salt": cache_salt}
    sampling = Sampling(max_new_tokens=1)
    chosen = routing.assign(TokenizedRequest(input_ids=list(input_ids), sampling=sampling, **names))
    if finishes:
        replica = routing.replicas[chosen]
        replica.state = ReplicaState(dp_rank=chosen, received=replica.sent, free_slots=100)
    return chosen


def test_a_popular_prefix_spreads_once_its_replica_is_busy():
    busy = routing()
    chosen = [send(busy, range(64), finishes=False) for _ in range(20)]
    assert chosen[:5] == [0, 0, 0, 0, 1] and chosen.count(0) == 10


def test_no_request_waits_for_its_prefix_while_a_slot_is_free():
    few = routing(max_running_requests=1)
    assert [send(few, range(64), finishes=False) for _ in range(2)] == [0, 1]


def test_a_preamble_a_salt_or_no_cache_draws_no_traffic():
    shared, salted, uncached = routing(), routing(), routing(disable_radix_cache=True)
    assert [send(shared, [*range(16), *[i] * 100]) for i in range(4)] == [0, 1, 0, 1]
    assert [send(salted, range(64), cache_salt=salt) for salt in "abba"] == [0, 1, 1, 0]
    assert [send(uncached, range(64)) for _ in range(4)] == [0, 1, 0, 1]


def test_the_router_forgets_what_a_replica_must_have_evicted():
    small = routing()
    assert [send(small, [token] * 1024) for token in (1, 1, 2, 3, 1)] == [0, 0, 1, 0, 1]
