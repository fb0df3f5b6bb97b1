"""Passes a connection from another host to the process that it is for."""

import socket

from localray.core import shortages, system
from localray.protocol.addresses import handover_socket
from localray.transport import sockets
from localray.transport.reactor import Reactor


class Handover:
    """Takes over `sock`, and passes it to the owner of the socket at `path`, however late that is.

    The caller takes a closed connection for the death of its peer. So this closes it only if the
    owner is gone, and waits out a full backlog or a lack of descriptors.
    """

    def __init__(
        self, reactor: Reactor, sock: socket.socket, path: bytes, note: bytes = b"!"
    ) -> None:
        self._reactor = reactor
        self._socket = sock
        self._path = handover_socket(path)
        self._note = note
        self._carrier: socket.socket | None = None
        reactor.connections.add(self)
        self._try()

    def close(self) -> None:
        self._reactor.connections.remove(self)
        if self._carrier:
            self._reactor.unwatch(self._carrier.fileno())
        self.abandon()

    def abandon(self) -> None:
        self._socket.close()
        if self._carrier:
            self._carrier.close()

    def _try(self) -> None:
        try:
            self._carrier = carrier = sockets.connect(self._path)
            self._reactor.watch(carrier.fileno(), lambda _: self.close())
            socket.send_fds(carrier, [self._note], [self._socket.fileno()])
        except (OSError, ValueError) as error:
            if not self._carrier and _will_pass(error):
                self._reactor.call_later(sockets.RETRY_DELAY, self._try)
            else:
                self.close()
        else:
            # macOS flushes a socket that is open only inside a message. So there, ours stays open
            # until the owner has taken its copy and closed the carrier.
            if system.LINUX:
                self.close()


def _will_pass(error: Exception) -> bool:
    is_short = isinstance(error, OSError) and error.errno in shortages.NO_DESCRIPTORS
    return is_short or isinstance(error, BlockingIOError)
