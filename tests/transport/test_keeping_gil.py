"""Dispatch goes on beside a thread that computes."""

import socket
import sys
import time
from contextlib import closing

import pytest

import localray as ray
from localray.client import current
from localray.core.clock import now
from localray.protocol.peer import ignore
from localray.transport.keeping_gil import GilKeepingIO
from localray.transport.reactor import Reactor
from tests.support import PATIENCE


def test_it_sends_and_receives_as_a_socket_does():
    io, data, received = GilKeepingIO(), bytes(range(256)) * 4000, b""
    near, far = socket.socketpair()
    with near, far:
        with pytest.raises(BlockingIOError):
            io.recv(far)
        assert io.readable([near.fileno(), far.fileno()]) == []
        while len(received) < len(data):
            count = io.send(near, memoryview(data)[len(received) :])
            assert io.readable([near.fileno(), far.fileno()]) == [far.fileno()]
            piece = io.recv(far)
            assert len(piece) == count
            received += piece
        far.close()
        with pytest.raises(BrokenPipeError):
            io.send(near, b"late")
        assert io.recv(near) == b""

    assert received == data


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs a GIL")
def test_a_reactor_that_runs_late_keeps_the_gil_and_loses_nothing(runtime):
    double, reactor = ray.remote(lambda data: data * 2), current.client.reactor
    refs, deadline = [], now() + PATIENCE

    while not (io := reactor.keeping_gil) and now() < deadline:
        refs.append(double.remote(b"ab"))
        sum(number * number for number in range(200_000))
    reactor._probe, reactor.keeping_gil = ignore, io  # From now on it keeps the GIL.
    refs += [double.remote(bytes([number]) * 20_000) for number in range(100)]

    assert io
    assert ray.get(refs)[-101:] == [b"abab", *(bytes([number]) * 40_000 for number in range(100))]


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs a GIL")
def test_a_turn_that_is_held_up_at_one_socket_keeps_the_gil_at_the_next():
    was_keeping = []

    def on_readable(_):
        was_keeping.append(bool(reactor.keeping_gil))
        time.sleep(0.005)  # As long as a computing thread keeps the GIL.
        reactor.stop()

    near, far = socket.socketpair()
    with near, far, closing(Reactor()) as reactor:
        reactor.measure_lag()
        for sock in (near, far):
            sock.send(b"!")
            reactor.watch(sock.fileno(), on_readable)
        reactor.run()

    assert was_keeping == [False, True]
