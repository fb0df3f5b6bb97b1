"""Talks to control without joining it, as tools and tests do."""

from __future__ import annotations

import math
import select
import socket
from collections import deque
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TypeVar

from localray.core.clock import now
from localray.core.ids import NodeID
from localray.core.text import printable
from localray.protocol import addresses
from localray.protocol import messages as m
from localray.protocol.specs import NodeInfo
from localray.protocol.wire import ProtocolError
from localray.transport import discovery, sockets
from localray.transport.blocking import BlockingConnection
from localray.transport.connection import read_answer
from localray.transport.network import open_socket

R = TypeVar("R")

_TIMEOUT = 30.0
_CHECK_INTERVAL = 0.1


class Admin:
    """A blocking connection to control. Only one thread at a time may use it."""

    def __init__(self, address: str, *, tls: bool | None = None) -> None:
        self.address = discovery.resolve_auto() if address == "auto" else address
        self.access, sock = discovery.reach(self.address, tls)
        self._connection = BlockingConnection(sock)
        self._unread: deque[m.Message] = deque()
        self._token = 0

    def ask(self, request: m.Request[R], timeout: float = _TIMEOUT) -> R:
        request.token = self._token = self._token + 1
        self._connection.send([request])
        deadline, others = now() + timeout, []
        try:
            while message := self.receive(deadline - now()):
                if not isinstance(message, m.Response):
                    others.append(message)
                elif message.token == request.token:
                    answer: R = read_answer(type(request), message)
                    return answer
        finally:
            self._unread.extendleft(reversed(others))
        raise TimeoutError(f"The cluster at {self.address} did not answer within {timeout:g} s.")

    def receive(self, timeout: float) -> m.Message | None:
        """The next message that control has sent, or None after the timeout."""
        deadline, poll = now() + timeout, select.poll()
        poll.register(self._connection.socket, select.POLLIN)
        while not self._unread:
            if not poll.poll(max(0, deadline - now()) * 1000):
                return None
            if (batch := self._connection.read(socket.MSG_DONTWAIT)) is None:
                if isinstance(error := self._connection.error, ProtocolError):
                    raise ConnectionError(f"Cannot talk to the cluster at {self.address}. {error}")
                raise ConnectionError(f"The cluster at {self.address} has ended.")
            self._unread += batch
        if isinstance(message := self._unread.popleft(), m.Dismissed):
            raise ConnectionError(message.text)
        return message

    def await_node(self, id: bytes, timeout: float, is_running: Callable[[], bool]) -> NodeInfo:
        """Wait for a new node to join, for as long as its process runs."""
        deadline = now() + timeout
        while now() < deadline:
            try:
                return self.ask(m.AwaitNode(id), _CHECK_INTERVAL)
            except TimeoutError:
                if not is_running():
                    raise ChildProcessError("Its daemon has exited.") from None
        raise TimeoutError(f"It had not joined after {timeout:g} seconds.")

    def stop_cluster(self) -> None:
        """Stop the cluster, and return once its processes have ended and its files are gone."""
        self._connection.send([m.StopCluster()])
        try:
            while self.receive(_TIMEOUT):
                pass
        except ConnectionError:
            return
        raise TimeoutError(f"The cluster at {self.address} did not stop within {_TIMEOUT:g} s.")

    def close(self) -> None:
        self._connection.socket.close()

    def __enter__(self) -> Admin:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def drain_nodes(
    control_address: str, node_ids: Iterable[str], *, deadline: float | None = 0, reason: str = ""
) -> None:
    """Move these nodes' work and objects elsewhere, and end each once it is empty.

    After `deadline` seconds they end anyway: by default at once, and with None never. This returns
    when the drain has begun. Draining a node again can only bring its deadline forward.
    """
    if not (deadline is None or (isinstance(deadline, Real) and float(deadline) >= 0)):
        raise ValueError(f"deadline must be None or seconds from now, but got {deadline!r}.")
    if not isinstance(reason, str):
        raise TypeError(f"reason must be a string, but got {reason!r}.")
    seconds = math.inf if deadline is None else float(deadline)
    ids = [NodeID.from_hex(id).binary() for id in node_ids]
    with Admin(control_address) as admin:
        admin.ask(m.DrainNodes(ids, printable(reason), seconds))


def shutdown_node(address: str, *, graceful: bool = True) -> None:
    """End the node at `NodeManagerAddress:NodeManagerPort`, in good order or as if it crashed."""
    try:
        if directory := discovery.directory_at(address):
            sock = sockets.connect_patiently(addresses.node_socket(directory))
        else:
            access = discovery.stranger(address)
            access.control.path = addresses.node_socket(b"")
            sock = open_socket(access, access.control, persist=False)
    except (ConnectionRefusedError, FileNotFoundError):
        raise ConnectionError(f"No node is running at {address}.") from None
    stop_node(sock, graceful=graceful)


def stop_node(sock: socket.socket, *, graceful: bool) -> None:
    """Takes a socket to a daemon, and returns when its node has ended."""
    with sock:
        daemon = BlockingConnection(sock)
        daemon.send([m.StopNode(graceful)])
        sock.settimeout(_TIMEOUT)
        while daemon.read() is not None:  # The daemon's exit closes the socket.
            pass
        if isinstance(daemon.error, ProtocolError):
            raise daemon.error
