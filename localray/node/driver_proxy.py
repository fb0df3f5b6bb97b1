"""Carries the bytes between a driver that has no node and a process on a third host."""

from __future__ import annotations

import socket
from contextlib import suppress
from functools import partial

from localray.core.system import READABLE, WRITABLE
from localray.protocol import wire
from localray.protocol.specs import Access, Endpoint
from localray.transport import network
from localray.transport.reactor import Reactor
from localray.transport.tcp import Dial

_CHUNK = 2**18


class DriverProxy:
    """It holds one chunk for each side at most, so the slower side sets the pace.

    When the far side ends, the driver still gets all that it said. When the driver ends, nobody
    is left to care.
    """

    def __init__(
        self, reactor: Reactor, access: Access, driver: socket.socket, endpoint: Endpoint
    ) -> None:
        self.node = endpoint.node
        self._reactor = reactor
        self._driver = driver
        self._owed: dict[socket.socket, bytes] = {}  # To each side that is still there.
        address, target = network.route(access, endpoint)
        self._dial = Dial(reactor, address, access.token, target, access.patience, self._on_dialed)
        reactor.connections.add(self)

    def close(self) -> None:
        self._reactor.connections.discard(self)
        self._dial.cancel()
        for side in list(self._owed):
            self._drop(side)
        self._driver.close()

    abandon = close  # A daemon does not fork.

    def _on_dialed(self, far: socket.socket | OSError) -> None:
        if isinstance(far, OSError):
            self.close()
            return
        for side, other in ((self._driver, far), (far, self._driver)):
            side.setblocking(False)
            self._owed[side] = b""
            self._reactor.watch(side.fileno(), partial(self._on_event, side, other))

    def _on_event(self, side: socket.socket, other: socket.socket, events: int) -> None:
        if events & WRITABLE:
            self._write(side)
        if events != WRITABLE:
            self._read(side, other)
        owed = self._owed
        for one, two in ((side, other), (other, side)):
            if one in owed:
                wanted = (0 if owed.get(two) else READABLE) | (WRITABLE if owed[one] else 0)
                self._reactor.watch_for(one.fileno(), wanted)
        if len(owed) == 1 and not owed[self._driver]:
            with suppress(OSError):
                self._driver.shutdown(socket.SHUT_WR)

    def _read(self, side: socket.socket, other: socket.socket) -> None:
        try:
            data = side.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data and side is self._driver:
            self.close()
        elif not data:
            self._drop(side)
        elif other in self._owed:
            self._owed[other] += data
            self._write(other)

    def _write(self, side: socket.socket) -> None:
        data = self._owed[side]
        try:
            self._owed[side] = data[side.send(data, wire.SEND_FLAGS) :]
        except BlockingIOError:
            return
        except OSError:
            self._owed[side] = b""  # It is gone. Reading reports that, after its last words.

    def _drop(self, side: socket.socket) -> None:
        del self._owed[side]
        self._reactor.unwatch(side.fileno())
        side.close()
