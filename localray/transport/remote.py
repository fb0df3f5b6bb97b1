"""A connection to another host. It takes time to open, and the link under it can fall silent."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from localray.core import system
from localray.core.clock import now
from localray.protocol.handshake import Target
from localray.protocol.messages import Message
from localray.protocol.peer import ignore
from localray.protocol.specs import LONGEST_SILENCE
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor
from localray.transport.tcp import Address, Dial, tune

if TYPE_CHECKING:
    from localray.transport.keeping_gil import GilKeepingIO

_LONGEST_LATENCY = 0.5
_LINK_ERRORS = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class RemoteConnection(Connection):
    """Without a socket it waits for `dial`. What is sent meanwhile is kept."""

    is_remote = True

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket | None,
        patience: float,
        on_message: Callable[[Message], object] = ignore,
        on_close: Callable[[], object] = ignore,
    ) -> None:
        self._patience = patience
        self._dial: Dial | None = None
        self._is_open = False
        super().__init__(reactor, sock, on_message, on_close)

    def dial(self, address: Address, token: bytes, target: Target) -> None:
        started = now()

        def on_dialed(outcome: socket.socket | OSError) -> None:
            if isinstance(outcome, OSError):
                self.error = outcome
                self.close()
            else:
                self.latency = min(now() - started, _LONGEST_LATENCY)
                self._attach(outcome)

        self._dial = Dial(self._reactor, address, token, target, self._patience, on_dialed)

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds
        tune(self._socket, seconds)
        self._reactor.call_later(seconds, self._check_silence)

    def was_cut(self) -> bool:
        return bool(self.error and (self.error.errno in _LINK_ERRORS or not self._is_open))

    def close_when_heard(self) -> None:
        if self._is_open:
            self._reactor.call_later(LONGEST_SILENCE * self._patience, self.close)
        else:
            self.close()

    def _attach(self, sock: socket.socket) -> None:
        self._is_open = True
        super()._attach(sock)
        self._reactor.call_later(self._patience, self._check_silence)

    def _check_silence(self) -> None:
        """Keepalive covers only an idle socket. With data under way, TCP waits for minutes."""
        if self.closed:
            return
        if system.silence(self._socket) > LONGEST_SILENCE * self._patience:
            self.error = OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
            self.close()
        else:
            self._reactor.call_later(self._patience, self._check_silence)

    # Until it is open, there is no socket to act on.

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

    def _write(self, io: GilKeepingIO | None) -> None:
        if self._is_open:
            super()._write(io)

    def _detach(self) -> None:
        if self._is_open:
            super()._detach()
        elif self._dial:
            self._dial.cancel()
