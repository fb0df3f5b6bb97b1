"""Opens connections, by Unix socket on a host and by TCP between hosts.

What TCP needs is imported on first use: a runtime on one machine never loads it.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from localray.protocol.messages import Message
from localray.protocol.peer import ignore
from localray.protocol.specs import Access, Endpoint, Identity
from localray.transport import sockets
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor
from localray.transport.unopened import BusyConnection

if TYPE_CHECKING:
    from localray.protocol.handshake import Target
    from localray.transport.remote import RemoteConnection
    from localray.transport.tcp import Address


def connect(
    access: Access,
    reactor: Reactor,
    endpoint: Endpoint,
    on_message: Callable[[Message], object] = ignore,
    on_close: Callable[[], object] = ignore,
) -> Connection:
    """Never blocks. If the peer is gone, the connection closes soon.

    Raises OSError if the fault is this process's own, such as a lack of descriptors.
    """
    if endpoint.host == access.host:
        try:
            sock = sockets.connect(endpoint.path)
        except (ConnectionError, FileNotFoundError):
            sock = sockets.already_closed()
        except BlockingIOError:
            busy = BusyConnection(reactor, None, on_message, on_close)
            busy.open_later(endpoint.path)
            return busy
        return Connection(reactor, sock, on_message, on_close)

    connection = _remote_kind(access)(reactor, None, access.patience, on_message, on_close)
    address, target = route(access, endpoint)
    connection.dial(address, access.credentials, target)
    return connection


def open_socket(access: Access, endpoint: Endpoint, *, persist: bool = True) -> socket.socket:
    """Waits, and raises OSError. With `persist`, it waits out a link that is down."""
    if endpoint.host == access.host:
        return sockets.connect_patiently(endpoint.path)

    from localray.transport import tcp

    address, target = route(access, endpoint)
    return tcp.connect(address, access.credentials, target, access.patience, persist=persist)


def adopt(access: Access, reactor: Reactor, sock: socket.socket) -> Connection:
    """A connection over a socket that is open already."""
    if sock.family == socket.AF_UNIX:
        return Connection(reactor, sock)
    return _remote_kind(access)(reactor, sock, access.patience)


def _remote_kind(access: Access) -> type[RemoteConnection]:
    if access.identity:
        from localray.transport.tls_connection import TlsConnection

        return TlsConnection

    from localray.transport.remote import RemoteConnection

    return RemoteConnection


def answer(access: Access, sock: socket.socket, target: Target) -> socket.socket:
    """Keep a socket that has come from another host, for the target that its caller named."""
    from localray.transport import tcp

    return tcp.secure(sock, access.credentials, target, is_caller=False)


def accept_handed_over(access: Access, door: socket.socket) -> socket.socket | None:
    """As `sockets.accept`, for a worker's connections that its node's gateway has admitted."""
    from localray.protocol.handshake import Target

    if handed := sockets.accept_handed_over(door):
        return answer(access, handed[0], Target.unpack(handed[1]))
    return None


def identity(token: bytes) -> Identity:
    from localray.transport import certificates

    return certificates.member(token)


def preload(access: Access) -> None:
    """For a server or a template, which could later lack the descriptors or the time for this."""
    if access.token:
        from localray.transport import tcp

        _remote_kind(access)
        tcp.prepare(access.credentials)


def route(access: Access, endpoint: Endpoint) -> tuple[Address, Target]:
    from localray.protocol.handshake import Target

    control, target = access.control, Target(endpoint.node, os.path.basename(endpoint.path))
    if access.is_relayed:
        return (control.ip, control.port), target
    # The head may have several addresses. The one that reached control is known to work.
    return (control.ip if endpoint.host == control.host else endpoint.ip, endpoint.port), target
