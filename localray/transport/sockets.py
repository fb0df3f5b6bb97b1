"""Unix sockets. Their directory, which only its owner may enter, is their access control."""

import errno
import os
import select
import socket
import time
from collections.abc import Callable

from localray.core import shortages, system
from localray.core.clock import now
from localray.transport import directories

RETRY_DELAY = 0.05  # Seconds between attempts, while descriptors or a backlog have run out.

_LONGEST_BUSY = 30
_HAND_OVER_TIMEOUT = 1.0


def new(family: socket.AddressFamily = socket.AF_UNIX) -> socket.socket:
    """A socket that does not block."""
    sock = shortages.with_descriptors(lambda: socket.socket(family))
    sock.setblocking(False)
    return sock


def listen(path: bytes) -> socket.socket:
    listener = new()
    try:
        listener.bind(path)
        listener.listen(4096)  # A busy actor accepts nobody until its call returns.
    except BaseException as error:
        listener.close()
        if isinstance(error, OSError) and error.errno in shortages.NO_ROOM:
            error.filename = path
        raise
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """Raises OSError only in a shortage. The connection then waits, so pause before a retry."""
    try:
        return shortages.with_descriptors(listener.accept)[0]
    except OSError as error:
        if error.errno in (*shortages.NO_DESCRIPTORS, errno.ENOMEM, errno.ENOBUFS):
            raise
        return None  # The connection broke while it waited.


def connect(path: bytes) -> socket.socket:
    """Never waits, though the socket that it returns does. A full backlog is BlockingIOError."""
    sock = new()
    try:
        sock.connect(path)
        sock.setblocking(True)
    except BaseException as error:
        sock.close()
        if isinstance(error, ConnectionRefusedError) and _may_be_busy(path):
            raise BlockingIOError(errno.EAGAIN, "Too many connections are waiting") from None
        raise
    return sock


def connect_patiently(path: bytes) -> socket.socket:
    """As `connect`, but it waits for a while for room in the backlog."""
    deadline = now() + _LONGEST_BUSY
    while True:
        try:
            return connect(path)
        except BlockingIOError:
            if now() > deadline:
                raise TimeoutError(
                    f"{os.fsdecode(path)} has accepted no connection for {_LONGEST_BUSY} seconds."
                ) from None
        time.sleep(RETRY_DELAY)


def already_closed() -> socket.socket:
    """A socket whose peer is gone."""
    sock, peer = shortages.with_descriptors(socket.socketpair)
    peer.close()
    return sock


def read_poller(sock: socket.socket) -> Callable[[float], list[tuple[int, int]]]:
    """A `poll` for one socket's input. It also sees the text that a `TlsSocket` holds."""
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    if not (has_unread := getattr(sock, "has_unread", None)):
        return poller.poll
    ready = [(sock.fileno(), select.POLLIN)]
    return lambda milliseconds: ready if has_unread() else poller.poll(milliseconds)


def receive_descriptors(sock: socket.socket, size: int, most: int) -> tuple[bytes, list[int]]:
    """Raises OSError if this process had no room for them. They are then lost."""
    data, descriptors, flags, _ = socket.recv_fds(sock, size, most)
    if flags & socket.MSG_CTRUNC:
        for descriptor in descriptors:
            os.close(descriptor)
        raise shortages.no_descriptors()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return data, descriptors


def accept_handed_over(listener: socket.socket) -> tuple[socket.socket, bytes] | None:
    """As `accept`, for a connection that `handover.py` has passed to us. It comes with a note."""
    with new():  # This keeps a descriptor free for the connection, which would be lost otherwise.
        carrier = accept(listener)
    if carrier is None:
        return None
    with carrier:
        carrier.settimeout(_HAND_OVER_TIMEOUT)
        try:
            note, descriptors = receive_descriptors(carrier, 4096, 1)
        except OSError:
            return None
    return (socket.socket(fileno=descriptors[0]), note) if descriptors else None


def _may_be_busy(path: bytes) -> bool:
    """macOS refuses a connection to a full backlog, just as it does one to a dead process.

    The difference shows soon: a daemon deletes a dead worker's socket, and a dead daemon or control
    no longer locks its directory.
    """
    return not system.LINUX and directories.is_in_use(os.path.dirname(path))
