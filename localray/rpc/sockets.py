"""Unix sockets. Their directory, which only its owner may enter, is their access control."""

import errno
import os
import socket

from localray.core import system

LOCAL_IP = "127.0.0.1"  # In the address of a private runtime too, though nothing listens there.
STREAMS = b"streams"  # What another host asks a node for, to copy blobs. It has no Unix socket.

_HAND_OVER_TIMEOUT = 1.0


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def control_socket(directory: bytes) -> bytes:
    return directory + b"/control"


def node_socket(directory: bytes) -> bytes:
    return directory + b"/node"


def arena_socket(directory: bytes) -> bytes:
    """Hands the arena's descriptor to whoever connects."""
    return directory + b"/arena"


def worker_socket(directory: bytes, worker: bytes) -> bytes:
    return directory + b"/w" + worker[:8].hex().encode()


def door(path: bytes) -> bytes:
    """Where the owner of a socket is handed the connections that came for it from other hosts."""
    return path + b".door"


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
    with connect(door(path)) as carrier:
        socket.send_fds(carrier, [note], [sock.fileno()])


def take_over(carrier: socket.socket) -> tuple[socket.socket, bytes] | None:
    """The connection that has come through a door, and its note."""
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
