"""A connection to another host. It takes time to open, and the link under it can fall silent."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable

from localray.core import system
from localray.core.clock import now
from localray.protocol.handshake import Target
from localray.protocol.messages import Message
from localray.protocol.peer import ignore
from localray.protocol.specs import LONGEST_SILENCE, Credentials
from localray.transport.reactor import Reactor
from localray.transport.tcp import Address, Dial, prepare, secure, tune
from localray.transport.unopened import UnopenedConnection

_LONGEST_LATENCY = 0.5
_LINK_ERRORS = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class RemoteConnection(UnopenedConnection):
    """Without a socket it waits for `dial`."""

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
        super().__init__(reactor, sock, on_message, on_close)

    def dial(self, address: Address, credentials: Credentials, target: Target) -> None:
        """Raises OSError if this process has no descriptor for it."""
        started = now()

        def on_dialed(outcome: socket.socket | OSError) -> None:
            if isinstance(outcome, OSError):
                self.error = outcome
                self.close()
            else:
                self.latency = min(now() - started, _LONGEST_LATENCY)
                self._attach(secure(outcome, credentials, target, is_caller=True))

        try:
            prepare(credentials)
            self._dial = Dial(
                self._reactor, address, credentials, target, self._patience, on_dialed
            )
        except OSError:
            self._reactor.connections.remove(self)
            raise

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

    def _detach(self) -> None:
        super()._detach()
        if self._dial and not self._is_open:
            self._dial.cancel()
