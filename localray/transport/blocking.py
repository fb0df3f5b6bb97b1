"""Messages without a reactor, for a thread that has nothing else to do while it waits."""

import socket
from collections.abc import Sequence

from localray.protocol import wire
from localray.protocol.messages import Message


class BlockingConnection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.error: OSError | None = None  # Why reading has ended, if it did not end in order.
        self._parser = wire.Parser()
        sock.setblocking(True)
        self._write(wire.OPENING)

    def send(self, batch: Sequence[Message]) -> None:
        self._write(wire.encode(batch))

    def read(self, flags: int = 0) -> list[Message] | None:
        """The messages that one read completes, which may be none. None once the peer is gone."""
        try:
            data = self.socket.recv(wire.READ_SIZE, flags)
            return self._parser.feed(data) if data else None
        except BlockingIOError:
            return []  # Its owner does not want to wait, and was woken for no text.
        except OSError as error:
            self.error = error.with_traceback(None)
            return None

    def receive(self) -> Message | None:
        """Wait for the only message that the peer sends."""
        while (batch := self.read()) is not None:
            if batch:
                return batch[0]
        return None

    def _write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data, wire.SEND_FLAGS)
        except OSError:
            return  # The peer is gone, which the next read reports.
