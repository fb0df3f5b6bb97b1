"""Unix sockets. Their directory, which only its owner may enter, is their access control."""

import errno
import os
import socket

from localray.core import system
from localray.protocol.addresses import handover_socket

_HAND_OVER_TIMEOUT = 1.0


def listen(path: bytes) -> socket.socket:
    listener = _new_socket()
    try:
        listener.bind(path)
        listener.listen(4096)  # A busy actor accepts nobody until its call returns.
        listener.setblocking(False)
    except BaseException:
        listener.close()
        raise
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    try:
        return listener.accept()[0]
    except OSError as error:
        if error.errno != errno.EMFILE:
            return None  # The connection broke while it waited.
        system.raise_descriptor_limit()
        return listener.accept()[0]


def connect(path: bytes) -> socket.socket:
    sock = _new_socket()
    try:
        sock.connect(path)
    except BaseException:
        sock.close()
        raise
    return sock


def already_closed() -> socket.socket:
    """A socket whose peer is gone."""
    sock, peer = socket.socketpair()
    peer.close()
    return sock


def receive_descriptors(sock: socket.socket, size: int, most: int) -> tuple[bytes, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(sock, size, most)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return data, descriptors


def hand_over(sock: socket.socket, path: bytes, note: bytes = b"!") -> None:
    """Pass a connection to the owner of the socket at `path`, which may take it much later."""
    with connect(handover_socket(path)) as carrier:
        socket.send_fds(carrier, [note], [sock.fileno()])


def take_over(carrier: socket.socket) -> tuple[socket.socket, bytes] | None:
    """The connection that `hand_over` has passed to us, and its note."""
    with carrier:
        carrier.settimeout(_HAND_OVER_TIMEOUT)
        try:
            note, descriptors = receive_descriptors(carrier, 4096, 1)
        except OSError:
            return None
    return (socket.socket(fileno=descriptors[0]), note) if descriptors else None


def _new_socket() -> socket.socket:
    try:
        sock = socket.socket(socket.AF_UNIX)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        system.raise_descriptor_limit()
        sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
    return sock
