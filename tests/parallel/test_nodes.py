"""One model on two nodes: over loopback, and between two network namespaces."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import pytest

from tests.parallel.helpers import assert_all_stop, listening_hosts, logprobs, scored
from tests.servers import OpenStream, Server, free_port

PROMPT = list(range(100, 140))
HOSTS = ("192.0.2.1", "192.0.2.2")  # they exist only inside the test's namespaces
_CLONE_NEWNET = 0x40000000


def node(model, rank, address, *flags):
    return Server(model, "--nnodes", 2, "--node-rank", rank, "--dist-init-addr", address, *flags)


@contextmanager
def two_nodes(model, address, *flags, second_in=None):
    with ExitStack() as stack:
        with second_in or nullcontext():  # it starts first, so it has to wait for node 0
            second = stack.enter_context(node(model, 1, address, *flags))
        first = stack.enter_context(node(model, 0, address, *flags))
        first.wait_until_ready()
        yield first, second


def assert_close(found, expected):
    for key in ("input_token_logprobs", "output_token_logprobs"):
        assert logprobs(found[key]) == pytest.approx(logprobs(expected[key]), abs=0.02)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@contextmanager
def inside(namespace):
    """This thread, and the sockets and processes that it makes."""
    libc = ctypes.CDLL(None)
    with (
        Path("/proc/thread-self/ns/net").open() as home,
        Path("/run/netns", namespace).open() as to,
    ):
        assert libc.setns(to.fileno(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture
def namespaces():
    """Two, joined by a cable and to nothing else."""
    if not shutil.which("ip"):
        pytest.skip("it needs `ip`, from iproute2")
    names = [f"treadle-test-{os.getpid()}-{number}" for number in (0, 1)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not permitted here: {error.stderr.strip()}")
        for name, host in zip(names, HOSTS, strict=True):
            ip(f"-n {name} address add {host}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def test_two_machines_serve_until_the_cable_is_cut(tiny_model, tiny_server, namespaces):
    expected, (here, there) = scored(tiny_server, PROMPT), namespaces
    with (
        inside(here),
        two_nodes(tiny_model, f"{HOSTS[0]}:5000", "--tp", 2, second_in=inside(there)) as nodes,
    ):
        assert_close(scored(nodes[0], PROMPT), expected)
        assert_all_stop(nodes, lambda: ip(f"-n {there} link set cable down"), "link to it is cut")
        assert "node 0 is gone, or the link to it is cut" in nodes[1].log()


def test_a_rank_that_dies_on_another_node_stops_both(tiny_model, tiny_server):
    with two_nodes(tiny_model, f"127.0.0.1:{free_port()}", "--pp", 2, "--dp", 2) as nodes:
        for _ in range(2):
            assert_close(scored(nodes[0], PROMPT), scored(tiny_server, PROMPT))
        assert listening_hosts(nodes[0]) == listening_hosts(nodes[1]) == {"127.0.0.1"}
        victim = nodes[1].children()["scheduler DP1 PP0"]
        assert_all_stop(nodes, victim.kill, "node 1: the scheduler DP1 PP0 was killed")


def test_a_signal_to_every_node_drains_and_stops_them(tiny_model):
    with two_nodes(tiny_model, f"localhost:{free_port()}", "--pp", 2) as (first, second):
        second.wait_for_log("Node 1 is ready")
        second.process.send_signal(signal.SIGTERM)
        second.wait_for_log("for node 0 to stop")
        stream = OpenStream(first, 200)
        first.process.send_signal(signal.SIGTERM)
        assert stream.last_event()["meta_info"]["completion_tokens"] == 200
        assert (first.wait_for_exit(), second.wait_for_exit()) == (0, 0)


def test_a_node_with_other_kernels_takes_the_kv_type_of_node_0(tiny_model, monkeypatch):
    address, flags = f"127.0.0.1:{free_port()}", ("--pp", 2, "--quantization", "int8")
    with node(tiny_model, 0, address, *flags) as first:
        monkeypatch.setenv("TREADLE_CPU_KERNELS", "portable")  # whose `auto` is float16, as on ARM
        with node(tiny_model, 1, address, *flags):
            first.wait_until_ready()
            assert scored(first, PROMPT)["output_token_logprobs"]


def test_nodes_that_disagree_are_refused_and_a_stray_caller_is_ignored(tiny_model):
    port = free_port()
    with node(tiny_model, 0, f"127.0.0.1:{port}", "--tp", 2) as first:
        first.wait_for_log("Waiting for the other nodes")
        with socket.create_connection(("127.0.0.1", port)) as probe:
            probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        with node(tiny_model, 1, f"127.0.0.1:{port}", "--pp", 2) as second:
            for server in (first, second):
                assert server.wait_for_exit() == 2
                assert "--tp-size is 2 on node 0 and 1 on node 1" in server.log().splitlines()[-1]


@pytest.mark.parametrize(("rank", "words"), [(0, "node 1 did not join"), (1, "node 0 did not")])
def test_a_node_does_not_wait_for_ever(tiny_model, rank, words):
    address = f"127.0.0.1:{free_port()}"
    with node(tiny_model, rank, address, "--tp", 2, "--dist-timeout", 0.3) as alone:
        assert alone.wait_for_exit() == 1
        assert words in alone.log().splitlines()[-1]
