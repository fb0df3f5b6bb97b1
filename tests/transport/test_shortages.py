"""Listeners, hand-overs and dials, when descriptors or a backlog have run out."""

import errno
import os
import socket
import threading

import pytest

import localray as ray
from localray.cluster.admin import Admin
from localray.core import system
from localray.protocol.addresses import handover_socket
from localray.protocol.specs import Access, Endpoint
from localray.transport import discovery, network, sockets
from localray.transport.connection import serve
from localray.transport.handover import Handover
from localray.transport.reactor import Reactor
from tests.shortages import descriptors_left, pin_soft_limit
from tests.support import wait_until


@pytest.fixture
def reactor(monkeypatch, tmp_path):
    pin_soft_limit(monkeypatch, tmp_path)
    reactor = Reactor()
    (thread := threading.Thread(target=reactor.run)).start()
    yield reactor
    reactor.call_soon(reactor.stop)
    thread.join()
    reactor.close()


@pytest.fixture
def path(leak_check):
    return bytes(leak_check.temp / "socket")


def on_reactor(reactor, function, *args):
    results = []
    reactor.call_soon(lambda: results.append(function(*args)))
    return wait_until(lambda: results, "the reactor has run it")[0]


def test_a_listener_with_no_descriptor_pauses_and_then_accepts(reactor, path):
    accepted, shortages, attempts = [], [], []

    def accept(listener):
        attempts.append(None)
        return sockets.accept(listener)

    with sockets.listen(path) as listener, sockets.connect(path):
        with descriptors_left(os.getpid()):
            on_reactor(reactor, serve, reactor, listener, accepted.append, shortages.append, accept)
            wait_until(lambda: len(attempts) >= 3, "it has tried again")
        wait_until(lambda: accepted, "it has accepted")[0].close()

    assert [error.errno for error in shortages] == [errno.EMFILE]


def test_a_connection_survives_a_hand_over_when_either_side_has_no_descriptor(reactor, path):
    caller, sock = socket.socketpair()
    with caller, sockets.listen(handover_socket(path)) as door:
        with descriptors_left(os.getpid()):
            on_reactor(reactor, Handover, reactor, sock, path)
        wait_until(lambda: not on_reactor(reactor, len, reactor.connections), "it is passed on")
        with descriptors_left(os.getpid(), 1), pytest.raises(OSError, match="ulimit -n"):
            sockets.accept_handed_over(door)

        with sockets.accept_handed_over(door)[0] as taken:
            taken.send(b"hello")
        assert caller.recv(5) == b"hello"


def test_on_macos_a_socket_stays_open_until_its_new_owner_has_it(reactor, path, monkeypatch):
    monkeypatch.setattr(system, "LINUX", False)
    caller, sock = socket.socketpair()
    with caller, sockets.listen(handover_socket(path)) as door:
        on_reactor(reactor, Handover, reactor, sock, path)
        assert sock.fileno() >= 0

        sockets.accept_handed_over(door)[0].close()

        assert caller.recv(1) == b""


def test_a_dial_to_another_host_with_no_descriptor_is_not_taken_for_a_cut_link(reactor):
    endpoint = Endpoint(b"node", "there", "127.0.0.1", 0, b"/worker")
    access = Access("address", "here", "127.0.0.1", endpoint)

    def dial():
        try:
            network.connect(access, reactor, endpoint).close()
        except OSError as error:
            return error

    assert on_reactor(reactor, dial) is None
    with descriptors_left(os.getpid()):
        assert "ulimit -n" in str(on_reactor(reactor, dial))
    assert not reactor.connections


@pytest.mark.parametrize("spare", [0, 1])
def test_a_search_with_no_descriptors_does_not_say_that_there_is_no_cluster(
    monkeypatch, tmp_path, spare
):
    pin_soft_limit(monkeypatch, tmp_path)
    address = ray.init(num_cpus=0)["address"]

    for search in (discovery.all_clusters, lambda: Admin(address), lambda: Admin("auto")):
        with descriptors_left(os.getpid(), spare), pytest.raises(OSError, match="ulimit -n"):
            search()

    assert discovery.all_clusters() == [address]
