"""The sockets of a worker's main thread: control's orders, and a channel for each caller.

The thread that runs a call reads it and writes its reply, so no hand-over costs time.
"""

from __future__ import annotations

import select
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from localray.core import locks, shortages, system
from localray.core.background import Background
from localray.core.clock import now
from localray.core.spinning import Spinner
from localray.protocol import addresses, wire
from localray.protocol.messages import Imported, JoinAsCaller, Message
from localray.shipping.preloading import ImportWatch
from localray.transport import sockets
from localray.transport.blocking import BlockingConnection
from localray.transport.refusing import Refuser

_PATIENCE_MS = 200  # How long a reply waits for a caller that does not read.
_SPIN = 150e-6


class Channel(BlockingConnection):
    """A caller's is made non-blocking, since macOS ignores MSG_DONTWAIT when it sends."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self.caller = b""
        self.closed = False
        self.refused_groups: set[str] = set()  # Their calls are dropped: see `SendAgain`.
        self.on_close: set[Callable[[], object]] = set()  # Any thread may change it.
        self.functions: dict[int | str, Any] = {}
        self._lock = locks.reentrant()  # A writer that gets no thread runs inside `reply`.
        self.backlog = 0
        self.may_wait = True  # For a moment, for room in the socket. An event loop must not.
        self._writer: Background | None = None

    def reply(self, batch: Sequence[Message]) -> bool:
        """Returns whether all of it has left this process. A stalled caller cannot stall us."""
        data: bytes | memoryview = wire.encode(batch)
        with self._lock:
            while not self.backlog:
                try:
                    written = self.socket.send(data, wire.SEND_FLAGS)
                except BlockingIOError:
                    written = 0
                except OSError:
                    return False
                if written == len(data):
                    return True
                data = memoryview(data)[written:]
                if not (self.may_wait and self._has_room_within(_PATIENCE_MS)):
                    break
            self.backlog += 1
            self._writer = self._writer or Background("replies")
            self._writer.submit(self._write_backlog, bytes(data))
            return False

    def finish_writing(self, timeout: float) -> None:
        if self._writer:
            self._writer.close(timeout)
        # Exiting with something unread resets a TCP connection, and drops what is not delivered.
        deadline = now() + timeout
        if timeout and self.socket.family != socket.AF_UNIX:
            while system.undelivered(self.socket) and now() < deadline:
                time.sleep(0.001)

    def has_delivered(self) -> bool:
        """Whether every reply so far would reach the caller, even if this host ended now."""
        is_local = self.socket.family == socket.AF_UNIX
        try:
            return not self.backlog and (is_local or not system.undelivered(self.socket))
        except (OSError, ValueError):
            return True  # Another thread has closed it, since the caller has gone.

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        for callback in self.on_close.copy():
            callback()

    def _has_room_within(self, milliseconds: int) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLOUT)
        return bool(poll.poll(milliseconds))

    def _write_backlog(self, data: bytes) -> None:
        """It ends when the caller has read it all, or has gone."""
        rest = memoryview(data)
        with suppress(OSError, ValueError):  # A closed socket cannot be polled.
            while rest:
                try:
                    rest = rest[self.socket.send(rest, wire.SEND_FLAGS) :]
                except BlockingIOError:
                    self._has_room_within(_PATIENCE_MS)
        with self._lock:
            self.backlog -= 1


class HookedChannel(Channel):
    """Calls a hook before each reply. It is a subclass, so that a plain channel pays nothing."""

    def __init__(self, hook: Callable[[], object], sock: socket.socket) -> None:
        super().__init__(sock)
        self._hook = hook

    def reply(self, batch: Sequence[Message]) -> bool:
        self._hook()
        return super().reply(batch)


Mail = tuple[Channel, Sequence[Message]]

# In a method of an async actor, the channel on which its call came.
current_channel: ContextVar[Channel] = ContextVar("channel")


class Mailbox:
    accept_handed_over: Callable[[socket.socket], socket.socket | None]  # Set it, if it takes any.

    def __init__(
        self,
        path: bytes,
        control: socket.socket,
        on_lost: Callable[[], object],
        *,
        takes_handovers: bool,
    ) -> None:
        self.orders = Channel(control)
        self.new_channel: Callable[[socket.socket], Channel] = Channel
        self.is_full = False  # The last new caller found no descriptor free.
        self._refuser: Refuser | None = None
        self._paused: list[int] = []  # Listeners that are left alone for a moment.
        self._on_lost = on_lost
        self._path = path
        self._listener = sockets.listen(path)
        self._handover_listener = (
            sockets.listen(addresses.handover_socket(path)) if takes_handovers else None
        )
        self._channels = {control.fileno(): self.orders}
        self._poller = system.new_poller()
        for sock in filter(None, (control, self._listener, self._handover_listener)):
            self._poller.register(sock.fileno(), system.READABLE)
        self._spinner = Spinner(_SPIN)
        self._imports = ImportWatch()

    def refuse_when_full(self) -> None:
        """For an actor. A worker of tasks that has no descriptor left is replaced instead."""
        self._refuser = Refuser("The actor")

    def receive(self, timeout: float | None) -> list[Mail]:
        """What has arrived, control's orders first. A closed channel comes with no messages."""
        if len(sys.modules) != self._imports.count:
            self.report_imports()
        mail: list[Mail] = []
        poll = self._poller.poll
        if self._paused:
            events = self._poll_without_paused(timeout)
        else:
            events = self._spinner.spin(poll, 0, 64) or poll(timeout, 64)
        for fd, _ in events:
            channel = self._channels.get(fd)
            if channel is None:
                self._accept(fd)
            elif channel is self.orders:
                mail.insert(0, (channel, self.read_orders()))
            elif (messages := channel.read()) is None:
                self._poller.unregister(fd)
                self._channels.pop(fd).close()
                channel.finish_writing(timeout=0)
                mail.append((channel, ()))
            elif messages:
                if not channel.caller and isinstance(hello := messages[0], JoinAsCaller):
                    channel.caller = hello.id
                    del messages[0]
                mail.append((channel, messages))
        return mail

    def report_imports(self, *, always: bool = False) -> None:
        if (modules := self._imports.news()) or always:
            self.orders.send((Imported(modules),))

    def read_orders(self) -> list[Message]:
        orders = self.orders.read()
        if orders is None:
            self._on_lost()  # The cluster is gone.
            raise SystemExit(1)
        return orders

    def ring(self) -> None:
        """From another thread: make `receive` return."""
        try:
            sockets.connect(self._path).close()
        except (BlockingIOError, ConnectionError, FileNotFoundError):
            return  # Other connections wake it, or it has been cut off.
        except OSError:
            self._on_lost()  # It rings only to end, and has no descriptor to do that gently.

    def has_delivered(self) -> bool:
        """From any thread."""
        return all(channel.has_delivered() for channel in self._channels.copy().values())

    def has_backlog(self) -> bool:
        return any(channel.backlog for channel in self._channels.values())

    def finish_writing(self, timeout: float) -> None:
        for channel in self._channels.values():
            channel.finish_writing(timeout)

    def cut_off(self) -> None:
        """From another thread: to its peers and to `receive`, the same as a close."""
        channels = list(self._channels.values())
        for sock in (self._listener, *(channel.socket for channel in channels)):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for channel in channels:
            channel.finish_writing(timeout=0)

    def close(self) -> None:
        self._poller.close()
        if self._refuser:
            self._refuser.close()
        for listener in filter(None, (self._listener, self._handover_listener)):
            listener.close()
        for channel in self._channels.values():
            channel.close()

    def _next_caller(self, listener: int) -> socket.socket | None:
        if self._handover_listener and listener == self._handover_listener.fileno():
            return self.accept_handed_over(self._handover_listener)
        return sockets.accept(self._listener)

    def _accept(self, listener: int) -> None:
        try:
            sock = self._next_caller(listener)
        except OSError as error:
            self._pause(listener, error)
            return
        self.is_full = False
        if self._refuser:
            self._refuser.on_accepted()
        if sock:
            self._channels[sock.fileno()] = self.new_channel(sock)
            sock.setblocking(False)
            self._poller.register(sock.fileno(), system.READABLE)

    def _pause(self, listener: int, error: OSError) -> None:
        """The new caller waits in the backlog, while those that are connected are served."""
        self._poller.unregister(listener)
        self._paused.append(listener)
        if not self.is_full:
            self.is_full = True
            cause = shortages.explain(error)
            print(f"This worker cannot accept a new caller. {cause}.", file=sys.stderr)
        if self._refuser:
            self._refuser.on_shortage(error, partial(self._next_caller, listener))

    def _poll_without_paused(self, timeout: float | None) -> list[tuple[int, int]]:
        delay = sockets.RETRY_DELAY if timeout is None else min(timeout, sockets.RETRY_DELAY)
        events: list[tuple[int, int]] = self._poller.poll(delay, 64)
        while self._paused:
            self._poller.register(self._paused.pop(), system.READABLE)
        return events
