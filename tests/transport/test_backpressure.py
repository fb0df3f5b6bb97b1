"""What waits for a slow reader stays within bounds."""

import logging
import socket
import threading

import pytest

from localray.client import console
from localray.node import throttle
from localray.protocol import messages as m
from localray.protocol import wire
from localray.transport import connection
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor
from tests.support import PATIENCE, wait_until


def test_a_throttle_closes_and_then_leaves_out_what_it_must_still_read():
    sent, questions, woken = [], [], []
    valve = throttle.Throttle(b"job", sent.append, lambda _, answer: questions.append(answer))
    output = m.Output(b"job", "f", False, ["x" * 2**20])

    for _ in range(100):
        valve.forward(output)
    valve.when_open(lambda: woken.append(len(sent)))

    assert (valve.is_open(), len(sent)) == (False, throttle.MOST // 2**20)
    for answer in questions:
        answer()
    assert valve.is_open() and len(woken) == 1
    assert sent[-1].lines[0].startswith(f"{101 - len(sent)} lines were left out")


def test_notices_that_cannot_be_written_are_counted_instead(monkeypatch):
    monkeypatch.setattr(console, "_MOST_NOTICES", 25)
    written, is_writable = [], threading.Event()
    logger = logging.Logger("stuck")
    logger.addFilter(lambda record: is_writable.wait(PATIENCE) and written.append(record.msg))
    monkeypatch.setattr(console, "logger", logger)
    screen = console.Console()

    for _ in range(100):
        screen.notify("ten chars.")
    is_writable.set()
    screen.close()

    *notices, apology = written
    assert len(notices) <= 4
    assert apology.startswith(f"{100 - len(notices)} notices were left out")


@pytest.fixture
def server(monkeypatch):
    """A connection on a running reactor, and the bare socket of its peer."""
    monkeypatch.setattr(connection, "_FAR_BEHIND", 2**20)
    reactor, (ours, theirs) = Reactor(), socket.socketpair()
    end = Connection(reactor, ours)
    end.is_server = True
    thread = threading.Thread(target=reactor.run)
    thread.start()
    with theirs:
        theirs.settimeout(PATIENCE)
        theirs.sendall(wire.OPENING)
        yield reactor, end, theirs
        reactor.call_soon(reactor.stop)
        thread.join()
    reactor.close()


def finish_turn(reactor, function, *args):
    """Returns once the reactor has run this, written what it sent, and looked for input."""
    for call in ((function, *args), (int,), (int,)):
        done = threading.Event()
        reactor.call_soon(*call)
        reactor.call_soon(reactor.before_sleep, done.set)
        assert done.wait(PATIENCE)


def receive(sock, parser, count):
    messages = []
    while len(messages) < count:
        messages += parser.feed(sock.recv(wire.READ_SIZE))
    return messages


def test_a_peer_that_does_not_read_is_not_served_until_it_has_caught_up(server):
    reactor, end, peer = server
    asked, large, parser = [], m.Response(1, bytes(2**22)), wire.Parser()
    end.on_message = asked.append
    finish_turn(reactor, end.send, large)

    peer.sendall(wire.encode([m.ListNodes()]))
    finish_turn(reactor, end.send, m.Notice("missed"))
    finish_turn(reactor, end.send, m.Release(b"needed"))

    assert not asked
    assert receive(peer, parser, 2) == [large, m.Release(b"needed")]
    wait_until(lambda: asked, "the request is taken")
    finish_turn(reactor, end.send, m.Notice("heard"))
    assert receive(peer, parser, 1) == [m.Notice("heard")]


def test_the_end_of_a_peer_that_is_not_being_served_is_noticed(server):
    reactor, end, peer = server
    finish_turn(reactor, end.send, m.Response(1, bytes(2**22)))

    peer.close()

    wait_until(lambda: end.closed, "the connection has closed")
