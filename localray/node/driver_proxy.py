"""Carries the bytes between a driver that has no node and a process on a third host.

TLS runs between those two, so these bytes are never decrypted here.
"""

from __future__ import annotations

import socket
from contextlib import suppress
from functools import partial

from localray.core.system import READABLE, WRITABLE
from localray.protocol import wire
from localray.protocol.specs import Access, Endpoint
from localray.transport import network, sockets
from localray.transport.reactor import Reactor
from localray.transport.tcp import Dial

_CHUNK = 2**18


class DriverProxy:
    """The proxy holds at most one chunk for each side, so the slower side sets the pace.

    When the far side closes, the driver still gets all that it sent. When the driver closes, the
    proxy closes at once and drops what is unsent.
    """

    def __init__(
        self, reactor: Reactor, access: Access, driver: socket.socket, endpoint: Endpoint
    ) -> None:
        self.node = endpoint.node
        self._reactor = reactor
        self._driver = driver
        self._unsent: dict[socket.socket, bytes] = {}  # It has a key for each side that is open.
        address, target = network.route(access, endpoint)
        self._new_dial = partial(
            Dial, reactor, address, access.credentials, target, access.patience, self._on_dialed
        )
        self._dial: Dial | None = None
        reactor.connections.add(self)
        self._start_dialing()

    def close(self) -> None:
        self._reactor.connections.discard(self)
        if self._dial:
            self._dial.cancel()
        for side in list(self._unsent):
            self._drop(side)
        self._driver.close()

    abandon = close  # The daemon never forks, so no other process shares these sockets.

    def _start_dialing(self) -> None:
        try:
            if self in self._reactor.connections:
                self._dial = self._new_dial()
        except OSError:  # No descriptor is free. If we closed, the driver would blame its peer.
            self._reactor.call_later(sockets.RETRY_DELAY, self._start_dialing)

    def _on_dialed(self, far: socket.socket | OSError) -> None:
        if isinstance(far, OSError):
            self.close()
            return
        for side, other in ((self._driver, far), (far, self._driver)):
            side.setblocking(False)
            self._unsent[side] = b""
            self._reactor.watch(side.fileno(), partial(self._on_event, side, other))

    def _on_event(self, side: socket.socket, other: socket.socket, events: int) -> None:
        if events & WRITABLE:
            self._write(side)
        if events != WRITABLE:
            self._read(side, other)
        unsent = self._unsent
        for one, two in ((side, other), (other, side)):
            if one in unsent:
                wanted = (0 if unsent.get(two) else READABLE) | (WRITABLE if unsent[one] else 0)
                self._reactor.watch_for(one.fileno(), wanted)
        if len(unsent) == 1 and not unsent[self._driver]:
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
        elif other in self._unsent:
            self._unsent[other] += data
            self._write(other)

    def _write(self, side: socket.socket) -> None:
        data = self._unsent[side]
        try:
            self._unsent[side] = data[side.send(data, wire.SEND_FLAGS) :]
        except BlockingIOError:
            return
        except OSError:
            # That side is gone. It is dropped by `_read`, once all that it sent has been read.
            self._unsent[side] = b""

    def _drop(self, side: socket.socket) -> None:
        del self._unsent[side]
        self._reactor.unwatch(side.fileno())
        side.close()
