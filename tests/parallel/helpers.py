"""What the tests of ranks, replicas and nodes share."""

import time

import psutil

from tests.servers import ROOT, OpenStream, generate_body, is_gone, wait_until

PLUGGED = (ROOT / "tests" / "parallel" / "plugged_server.py",)  # a `program`
ENDLESS = 8000  # tokens
SECONDS_TO_STOP = 15  # as docs/scaling.md promises


def scored(server, input_ids, max_new_tokens=4):
    """The reply's `meta_info`, with logprobs for the prompt too."""
    body = generate_body(max_new_tokens, None, input_ids=input_ids, return_logprob=True)
    reply = server.post("/generate", body | {"logprob_start_len": 0})
    assert reply.status_code == 200, reply.text
    return reply.json()["meta_info"]


def logprobs(entries):
    return [entry[0] for entry in entries if entry[0] is not None]


def continued(server, input_ids, max_new_tokens=4):
    """The new tokens with their logprobs, and how much of the prompt was cached."""
    body = generate_body(max_new_tokens, None, input_ids=input_ids, return_logprob=True)
    meta = server.post("/generate", body).json()["meta_info"]
    return meta["output_token_logprobs"], meta["cached_tokens"]


def processes_of(*servers):
    return [p for s in servers for p in (psutil.Process(s.process.pid), *s.children().values())]


def listening_hosts(server):
    connections = [c for process in processes_of(server) for c in process.net_connections()]
    return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}


def assert_all_stop(servers, harm, naming):
    """An open stream ends with an error, and every process ends, in the promised time."""
    processes, stream = processes_of(*servers), OpenStream(servers[0], ENDLESS)
    started = time.monotonic()
    harm()
    assert naming in stream.last_event()["error"]["message"]
    assert [server.wait_for_exit() for server in servers] == [1] * len(servers)
    wait_until(lambda: all(map(is_gone, processes)))
    assert time.monotonic() - started < SECONDS_TO_STOP
    for server in servers:
        assert not list(server.temp_dir.glob("treadle-*"))
