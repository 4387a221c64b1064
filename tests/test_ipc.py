"""A `Channel` on a real socket pair."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from treadle.ipc import Channel

LARGE = bytes(range(256)) * 2**14  # more than a socket's buffer holds


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_frames_of_many_threads_arrive_whole_and_then_the_end(ends):
    sender, receiver = map(Channel, ends)
    frames = [b"", b"a", LARGE, LARGE[::-1]] * 2
    with ThreadPoolExecutor(9) as pool:
        received = pool.submit(list, receiver)
        with closing(sender):
            list(pool.map(sender.send, frames))
    assert sorted(received.result()) == sorted(frames)
    with pytest.raises(ConnectionError):
        receiver.receive()


def test_a_send_need_not_wait_for_a_peer_that_reads_nothing(ends):
    ours, theirs = Channel(ends[0], blocking=False), Channel(ends[1])
    ours.send(LARGE)
    for channel in (ours, theirs):  # one has no frame, and the other a part of one
        with pytest.raises(TimeoutError):
            channel.receive(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: theirs.send(theirs.receive()))
        assert ours.receive() == LARGE


def test_the_last_frame_of_a_peer_that_left_ours_unread_arrives(ends):
    ours, theirs = map(Channel, ends)
    ours.send(b"unread")
    theirs.send(b"last")
    ends[1].close()
    ours.send(b"too late")
    assert list(ours) == [b"last"]


def test_another_protocol_is_refused_at_once(ends):
    ends[1].sendall(b"GET / HTTP/1.1\r\n")
    with pytest.raises(ConnectionError, match="too long"):
        Channel(ends[0], max_bytes=2**20).receive()
