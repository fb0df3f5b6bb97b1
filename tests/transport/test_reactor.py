"""The reactor's turns: when another thread may act in its place, and what waits for their end."""

import socket
from contextlib import closing

from localray.protocol.messages import ForgetFunctions
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor


def test_a_visit_is_refused_during_a_turn_and_after_the_last():
    """What a late visitor sent would never be answered or failed."""
    admitted = []
    with closing(Reactor()) as reactor:

        def try_visit():
            admitted.append(reactor.run_if_idle(lambda: True))

        try_visit()
        reactor.call_soon(try_visit)
        reactor.call_soon(reactor.stop)
        reactor.run()
        try_visit()

    assert admitted == [True, False, False]


def test_a_message_counts_as_unread_if_its_peer_is_found_gone_in_the_same_turn():
    ours, theirs = socket.socketpair()
    with closing(Reactor()) as reactor:
        connection = Connection(reactor, ours)
        with theirs:
            assert theirs.recv(1024)  # With the opening unread, the close would be a reset.

        connection.send(ForgetFunctions())
        connection.drain()

    assert connection.closed and connection.left_unread
