"""Copying a blob from another host."""

import socket
from queue import SimpleQueue
from types import SimpleNamespace

from localray.node.sources import RemoteSource
from localray.protocol.messages import Place
from localray.transport import network
from tests.support import PATIENCE


def test_a_request_that_is_never_answered_fails_so_that_another_copy_can_be_tried(monkeypatch):
    ours, silent = socket.socketpair()
    monkeypatch.setattr(network, "open_socket", lambda *_, **__: ours)
    reactor = SimpleNamespace(call_soon=lambda function, *args: function(*args))
    node = SimpleNamespace(endpoint=lambda name: name)
    source, outcomes = RemoteSource(reactor, SimpleNamespace(patience=0.01), node), SimpleQueue()

    with silent:
        source.copy(b"blob", 1, None, Place(0), outcomes.put)
        try:
            assert isinstance(outcomes.get(timeout=PATIENCE), TimeoutError)
        finally:
            source.close()
