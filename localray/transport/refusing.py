"""Turns newcomers away, with the reason, when a server has no descriptor left for them."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from localray.core import shortages
from localray.core.clock import now
from localray.protocol import wire
from localray.protocol.messages import Dismissed

_PATIENCE = 3.0  # Seconds for which newcomers wait, since many shortages pass at once.
_SPARES = 2  # A connection that is handed over takes two.
_LAST_WORD = 0.1  # Seconds for a newcomer to read its refusal and hang up.


class Refuser:
    """Keeps spare descriptors, and gives them up for just as long as one refusal takes."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._spares: list[int] = []
        self._short_since: float | None = None
        self._refill()

    def on_accepted(self) -> None:
        self._short_since = None
        self._refill()

    def on_shortage(self, error: OSError, accept: Callable[[], socket.socket | None]) -> None:
        """Call each time that `accept` has failed. If that has lasted, one newcomer is refused."""
        if self._short_since is None:
            self._short_since = now()
        if now() - self._short_since < _PATIENCE:
            return
        text = f"{self._server} cannot accept a new connection. {shortages.explain(error)}."
        self.close()
        with suppress(OSError):  # The newcomer has gone, or another thread took the spares.
            if sock := accept():
                _dismiss(sock, text)
        self._refill()

    def close(self) -> None:
        while self._spares:
            os.close(self._spares.pop())

    def _refill(self) -> None:
        with suppress(OSError):  # The next call tries again.
            while len(self._spares) < _SPARES:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))


def _dismiss(sock: socket.socket, text: str) -> None:
    """Closing with something unread would reset the connection, so this reads to its end."""
    deadline = now() + _LAST_WORD
    with sock:
        sock.settimeout(_LAST_WORD)
        sock.sendall(wire.OPENING + wire.encode([Dismissed(text)]))
        while now() < deadline and sock.recv(wire.READ_SIZE):
            pass
