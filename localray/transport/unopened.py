"""Connections that can be used before they have a socket. What is sent meanwhile is kept."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from localray.protocol.peer import ignore
from localray.transport import sockets
from localray.transport.connection import Connection

if TYPE_CHECKING:
    from localray.transport.keeping_gil import GilKeepingIO


class UnopenedConnection(Connection):
    _is_open = False

    def mute(self) -> None:
        if self._is_open:
            super().mute()

    def unmuter(self) -> Callable[[], object]:
        return super().unmuter() if self._is_open else ignore

    def drain(self) -> None:
        if self._is_open:
            super().drain()

    def abandon(self) -> None:
        self.closed = True
        if self._is_open:
            super().abandon()

    def _attach(self, sock: socket.socket) -> None:
        self._is_open = True
        super()._attach(sock)

    def _write(self, io: GilKeepingIO | None) -> None:
        if self._is_open:
            super()._write(io)

    def _detach(self) -> None:
        if self._is_open:
            super()._detach()


class BusyConnection(UnopenedConnection):
    """A connection to a process of this host whose backlog is full, as a busy actor's can be."""

    def open_later(self, path: bytes) -> None:
        self.left_unread = True
        self._reactor.call_later(sockets.RETRY_DELAY, self._try, path)

    def _try(self, path: bytes) -> None:
        if self.closed:
            return
        try:
            sock = sockets.connect(path)
        except (ConnectionError, FileNotFoundError):
            self.close()
        except OSError:  # It is still busy, or this process has no descriptor just now.
            self.open_later(path)
        else:
            self.left_unread = False
            self._attach(sock)
