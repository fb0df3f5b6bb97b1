"""Connects `Control`, which does no I/O itself, to sockets and timers."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from localray.control.control import Control
from localray.control.delays import DelayLine
from localray.control.routing import Session
from localray.control.scheduler import WAIT_FOR_PREFERRED
from localray.core.clock import now
from localray.protocol import addresses
from localray.protocol.messages import Launch, Message, StopCluster
from localray.transport import network, sockets
from localray.transport.connection import serve
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from localray.protocol.handshake import Target

_TICK = 0.2


class ControlServer:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._reactor = Reactor()
        self._access = access = launch.access
        self._control = Control(launch.config, now, (access.address, access.control))

    def serve(self, listener: socket.socket) -> None:
        reactor = self._reactor
        listener.setblocking(False)
        serve(reactor, listener, self._accept)
        if listeners := self._launch.control_listeners:
            from localray.transport.tcp import AuthenticatingListener

            AuthenticatingListener(
                reactor, listeners, self._access.token, self._access.patience, self._admit
            )
        reactor.call_later(_TICK, self._tick)
        reactor.run()

    def stop(self) -> None:
        """Any thread may call this."""
        self._reactor.call_soon(self._reactor.stop)

    def close(self) -> None:
        self._reactor.abandon()

    def _admit(self, sock: socket.socket, target: Target) -> None:
        """Accept a connection, or pass it to a daemon on this host if it is for another process.

        A driver that has no node of its own reaches every process through control's port.
        """
        if not target.node:
            self._accept(sock)
            return
        living = self._control.living
        here = (node.info for node in living.values() if node.info.host == self._access.host)
        with sock, suppress(OSError):  # The driver sees that its peer is gone.
            if (node := living.get(target.node)) and (relay := next(here, None)):
                info = node.info
                endpoint = info.endpoint(os.path.join(info.directory, target.name))
                path = addresses.node_socket((info if info.host == relay.host else relay).directory)
                sockets.hand_over(sock, path, msgspec.msgpack.encode(endpoint))

    def _accept(self, sock: socket.socket) -> None:
        connection = network.adopt(self._access, self._reactor, sock)
        connection.is_server = True
        session = Session(self._control, connection)

        def deliver(message: Message) -> None:
            self._reactor.before_sleep(self._schedule)
            if type(message) is StopCluster:
                self._reactor.stop()
            session.handle(message)

        def on_close() -> None:
            self._reactor.before_sleep(self._schedule)
            line.flush()
            session.end()

        line = DelayLine(self._reactor, self._control.delays, deliver)
        connection.on_message, connection.on_close = line.receive, on_close

    def _schedule(self) -> None:
        self._control.schedule()
        if self._control.scheduler.awaits_preferred_node:
            self._reactor.call_later(WAIT_FOR_PREFERRED, self._schedule_again)

    def _schedule_again(self) -> None:
        self._control.scheduler.tick()
        self._reactor.before_sleep(self._schedule)

    def _tick(self) -> None:
        self._control.tick()
        self._reactor.before_sleep(self._schedule)
        self._reactor.call_later(_TICK, self._tick)
