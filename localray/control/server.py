"""Connects `Control`, which does no I/O itself, to sockets and timers.

An exception in a handler costs only the connection that it was serving, and one in a timer only
that run. But if control's tables no longer agree afterwards, or a timer fails again and again, then
nothing that control says can be trusted, and it ends the cluster.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from localray.control.control import Control
from localray.control.delays import DelayLine
from localray.control.routing import Session
from localray.control.scheduler import WAIT_FOR_PREFERRED
from localray.core import shortages
from localray.core.clock import now
from localray.protocol import addresses
from localray.protocol.messages import Dismissed, Launch, Message, StopCluster
from localray.transport import network
from localray.transport.connection import serve
from localray.transport.handover import Handover
from localray.transport.reactor import Reactor
from localray.transport.refusing import Refuser
from localray.transport.scratch_file import ScratchFile

if TYPE_CHECKING:
    from localray.protocol.handshake import Target

_TICK = 0.2
_MOST_FAULTY_TICKS = 25  # In a row.


class ControlServer:
    _faulty_ticks = 0
    _last_fault = ""  # Of a timer, since the last tick.

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._reactor = Reactor()
        self._access = access = launch.access
        self._file = ScratchFile(launch.node.spill_root)
        self._refuser = Refuser("The cluster's control process")
        self._control = Control(launch.config, now, (access.address, access.control), self._file)

    def serve(self, listener: socket.socket) -> None:
        reactor = self._reactor
        listener.setblocking(False)
        serve(reactor, listener, self._accept, self._on_shortage, refuser=self._refuser)
        if listeners := self._launch.control_listeners:
            from localray.transport.tcp import AuthenticatingListener

            network.preload(self._access)
            credentials, patience = self._access.credentials, self._access.patience
            AuthenticatingListener(
                reactor, listeners, credentials, patience, self._admit, self._on_shortage
            )
        reactor.call_later(_TICK, self._tick)
        reactor.run()

    def stop(self) -> None:
        """Any thread may call this."""
        self._reactor.call_soon(self._reactor.stop)

    def close(self) -> None:
        self._reactor.abandon()
        self._refuser.close()
        self._file.close()

    def _admit(self, sock: socket.socket, target: Target) -> None:
        """Accept a connection, or pass it to a daemon on this host if it is for another process.

        A driver that has no node of its own reaches every process through control's port.
        """
        if not target.node:
            self._accept(network.answer(self._access, sock, target))
            return
        living = self._control.living
        here = (node.info for node in living.values() if node.info.host == self._access.host)
        if (node := living.get(target.node)) and (relay := next(here, None)):
            info = node.info
            endpoint = info.endpoint(os.path.join(info.directory, target.name))
            path = addresses.node_socket((info if info.host == relay.host else relay).directory)
            Handover(self._reactor, sock, path, msgspec.msgpack.encode(endpoint))
        else:
            sock.close()  # The driver sees that its peer is gone.

    def _on_shortage(self, error: OSError) -> None:
        if text := self._control.on_cannot_accept(shortages.explain(error)):
            _log(text)

    def _accept(self, sock: socket.socket) -> None:
        self._control.on_accepted()
        connection = network.adopt(self._access, self._reactor, sock)
        connection.is_server = True
        session = Session(self._control, connection)

        def deliver(message: Message) -> None:
            self._reactor.before_sleep(self._schedule)
            if type(message) is StopCluster:
                self._reactor.stop()
            try:
                session.handle(message)
            except Exception as error:
                self._on_fault(error, session)

        def on_close() -> None:
            self._reactor.before_sleep(self._schedule)
            line.flush()
            try:
                session.end()
            except Exception as error:
                self._on_fault(error, session)

        line = DelayLine(self._reactor, self._control.delays, deliver)
        connection.on_message, connection.on_close = line.receive, on_close
        connection.on_fault = partial(self._on_fault, session=session)

    def _schedule(self) -> None:
        self._run_guarded(self._control.schedule)
        if self._control.scheduler.awaits_preferred_node:
            self._reactor.call_later(WAIT_FOR_PREFERRED, self._schedule_again)

    def _schedule_again(self) -> None:
        self._control.scheduler.tick()
        self._reactor.before_sleep(self._schedule)

    def _tick(self) -> None:
        self._faulty_ticks = self._faulty_ticks + 1 if self._last_fault else 0
        if self._faulty_ticks >= _MOST_FAULTY_TICKS:
            self._end_cluster(f"this has gone on for seconds: {self._last_fault}")
        self._last_fault = ""
        for timer in self._control.timers:
            self._run_guarded(timer)
        self._reactor.before_sleep(self._schedule)
        self._reactor.call_later(_TICK, self._tick)

    # Faults

    def _run_guarded(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception as error:
            self._on_fault(error)

    def _on_fault(self, error: Exception, session: Session | None = None) -> None:
        fault = _describe(error)
        if session:
            because = f"control has failed on one of its messages, with {fault}"
            self._report(error, f"A connection has been closed, because {because}")
            session.stop_listening()
            session.peer.send(Dismissed(f"This connection has been closed, because {because}."))
        elif not (self._faulty_ticks or self._last_fault):
            self._report(error, f"Control has failed in work of its own, with {fault}")
        if not session:
            self._last_fault = fault
        # By then the notices are written, and a handler that had called this one has finished.
        self._reactor.before_sleep(partial(self._contain, fault, session))

    def _report(self, error: Exception, text: str) -> None:
        self._control.tell_everyone("control_error", f"{text}. This is a bug in localray.")
        with suppress(Exception):  # A full disk, or a lack of descriptors, may be the very cause.
            sys.excepthook(type(error), error, error.__traceback__)

    def _contain(self, fault: str, session: Session | None) -> None:
        try:
            self._control.check_invariants()
            if session:
                session.dismiss(f"control had failed on one of its messages, with {fault}")
            else:
                self._control.scheduler.refuse_culprit(f"Control has failed on it, with {fault}.")
        except Exception as error:
            self._end_cluster(f"its tables no longer agree ({error}) after {fault}")

    def _end_cluster(self, because: str) -> None:
        text = f"Control has ended the cluster, because {because}. This is a bug in localray."
        _log(text)
        self._control.tell_everyone("control_error", text)
        for client in self._control.clients.values():
            client.send(Dismissed(text))
        self._reactor.stop()


def _log(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr)


def _describe(error: Exception) -> str:
    """The error and where it was raised. This opens no file, since that may be what has failed."""
    place, last = "", error.__traceback__
    while last:
        code = last.tb_frame.f_code
        place = f" (in {code.co_name}, {os.path.basename(code.co_filename)}:{last.tb_lineno})"
        last = last.tb_next
    return f"{type(error).__name__}: {shortages.explain(error):.500}{place}"
