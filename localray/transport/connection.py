"""A socket that carries messages on a reactor."""

from __future__ import annotations

import itertools
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import msgspec

from localray.core import atomic
from localray.core.spinning import Spinner
from localray.core.system import READABLE, WRITABLE
from localray.protocol import wire
from localray.protocol.messages import ClusterError, Message, Notice, Request, Response, TaskHistory
from localray.protocol.peer import ignore
from localray.transport import sockets
from localray.transport.reactor import QueuedCall, Reactor
from localray.transport.refusing import Refuser

if TYPE_CHECKING:
    from localray.transport.keeping_gil import GilKeepingIO

R = TypeVar("R")

_SPIN = 100e-6
_UNHURRIED_DELAY = 0.005
_FAR_BEHIND = 2**26  # Bytes queued for a peer since it last caught up.
_EXPENDABLE = (ClusterError, Notice, TaskHistory)  # Nobody has asked for these, or waits for them.


class Connection:
    """Sending never blocks or fails. The end of the connection is reported once, to `on_close`.

    A peer that is far behind with its reading misses what is expendable, and a server takes no
    more of its requests, until it has caught up. All other traffic is bounded where it starts.
    """

    is_remote = False
    is_server = False  # Only one end may be, or each could wait for the other to read.
    latency = 0.0  # Seconds that a few round trips take.
    # If it is set, it gets the exceptions from handling this connection, and the reactor lives on.
    on_fault: Callable[[Exception], object] | None = None

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket | None,
        on_message: Callable[[Message], object] = ignore,
        on_close: Callable[[], object] = ignore,
    ) -> None:
        self.on_message = on_message
        self.on_close = on_close
        self.closed = False
        self.left_unread = False  # The peer ended without reading the last of what we sent.
        self.error: OSError | None = None
        self._reactor = reactor
        self._parser = wire.Parser()
        self._decode_lone: Callable[[bytes], Message | None] = wire.decode_lone
        self._batch: list[Message] = []
        self._unhurried: list[Message] = []  # Invariant: it is empty unless `_batch` is.
        # Each item is a frame, followed by the size of every piece of it that was written.
        self._unsent: deque[list[Any]] = deque([[wire.OPENING]])
        self._outbox = self._unsent  # What goes to the socket. With TLS it holds their records.
        self._behind = 0
        self._events = READABLE
        self._spinner = Spinner(_SPIN)
        self._tokens = itertools.count(1)
        self._requests: dict[int, tuple[Any, Callable[[Any], object], Callable[[], object]]] = {}
        reactor.connections.add(self)
        if sock:
            self._attach(sock)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        if not self._batch:
            self._reactor.before_sleep(self._flush)
            if self._unhurried:
                self._batch, self._unhurried = self._unhurried, []
        self._batch.append(message)

    def send_unhurried(self, message: Message) -> None:
        """Send it, in order, with the next message or after a moment. That spares a wake-up."""
        if self._batch:
            self._batch.append(message)
            return
        if not self._unhurried:
            self._reactor.call_later(_UNHURRIED_DELAY, self._stop_delaying)
        self._unhurried.append(message)

    def _stop_delaying(self) -> None:
        if self._unhurried:
            self.send(self._unhurried.pop())

    def send_now(self, batch: Sequence[Message], note: QueuedCall | None) -> None:
        """Write from a thread that is inside the reactor's `run_if_idle`, which saves a wake-up.

        The reactor runs `note` before it handles any answer, and so learns what was sent.
        """
        frame = [wire.encode(batch)]
        try:
            if note:
                atomic.append_to_both(self._unsent, frame, self._reactor.calls, note)
            else:
                self._unsent.append(frame)
            self._write(None)
        finally:
            if self._unsent:
                self._reactor.call_soon(self._flush)

    def peek(self, *, may_sleep: bool) -> tuple[Message | None, Callable[[], object]]:
        """From inside `run_if_idle`: spin, or sleep for a millisecond, for one lone message.

        It stays unread. The function that comes with it reads it, and runs no Python code.
        """
        if self.closed or self._unsent or not self._parser.is_between_frames():
            return None, ignore
        arrivals = select.poll()
        arrivals.register(self._socket, select.POLLIN)
        if not (self._spinner.spin(arrivals.poll, 0) or arrivals.poll(int(may_sleep))):
            return None, ignore
        try:
            data = self._socket.recv(wire.READ_SIZE, socket.MSG_PEEK)
        except OSError as error:
            # The kernel reports a socket error once. The reactor's next read will not see it, so
            # record it here.
            self._on_error(error)
            return None, ignore
        return self._decode_lone(data), partial(self._socket.recv, len(data))

    def mute(self) -> None:
        """From a thread that is about to `peek`: keep an arrival from waking the reactor."""
        self._reactor.watch_for(self._socket.fileno(), 0)

    def unmuter(self) -> Callable[[], object]:
        """A function that undoes `mute`. It runs no Python code."""
        return partial(self._reactor.watch_for, self._socket.fileno(), self._events)

    def request(
        self, request: Request[R], on_answer: Callable[[R], object], on_loss: Callable[[], object]
    ) -> None:
        request.token = next(self._tokens)
        self._expect(request, on_answer, on_loss)
        self.send(request)

    def request_soon(
        self, request: Request[R], on_answer: Callable[[R], object], on_loss: Callable[[], object]
    ) -> None:
        """From a calling thread."""
        request.token = next(self._tokens)
        note = (self._expect, (request, on_answer, on_loss))
        if self._reactor.calls or not self._reactor.run_if_idle(self._send_if_clear, request, note):
            self._reactor.call_soon(self.request, request, on_answer, on_loss)

    def send_soon(self, message: Message) -> None:
        """From a calling thread."""
        if self._reactor.calls or not self._reactor.run_if_idle(self._send_if_clear, message, None):
            self._reactor.call_soon(self.send, message)

    def _send_if_clear(self, message: Message, note: QueuedCall | None) -> bool:
        if self.closed or self._reactor.calls or self._unhurried:
            return False
        self.send_now((message,), note)
        return True

    def _expect(
        self, request: Request[R], on_answer: Callable[[R], object], on_loss: Callable[[], object]
    ) -> None:
        if self.closed:
            on_loss()
        else:
            self._requests[request.token] = (type(request), on_answer, on_loss)

    def reply(self, request: Request[R], body: R) -> None:
        if request.token:  # A request with no token wants no answer.
            self.send(Response(request.token, body))

    def drain(self) -> None:
        """Handle all that the peer has written so far."""
        while not self.closed and self._read():
            pass

    def hang_up(self) -> None:
        """The peer is known to be dead: handle what has arrived, then close."""
        self.drain()
        self.close()

    def close_when_heard(self) -> None:
        """The peer has ended, but its host has not, so close once all that it sent has come."""
        self.hang_up()

    def set_patience(self, seconds: float) -> None:
        """Set how long the network under it may be down. A Unix socket ignores this."""

    def was_cut(self) -> bool:
        """Whether it closed because the peer could not be reached. The peer may be alive."""
        return False

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.left_unread |= bool(self._batch)
        self._reactor.connections.remove(self)
        self._detach()
        self._unsent.clear()
        self._outbox.clear()
        on_close, self.on_close, self.on_message = self.on_close, ignore, ignore
        on_close()
        self.give_up_on_answers()

    def give_up_on_answers(self) -> None:
        """Report every unanswered request as lost."""
        requests, self._requests = self._requests, {}
        for _, _, on_loss in requests.values():
            on_loss()

    def abandon(self) -> None:
        """In a forked child: drop our copy of the socket and leave the parent's alone."""
        self.closed = True
        self._socket.close()

    def _attach(self, sock: socket.socket) -> None:
        self._socket, self._events = sock, READABLE
        sock.setblocking(False)
        self._reactor.watch(sock.fileno(), self._on_event)
        self._flush()

    def _detach(self) -> None:
        self._reactor.unwatch(self._socket.fileno())
        self._socket.close()

    def _on_error(self, error: OSError) -> None:
        self.error = self.error or error.with_traceback(None)
        self.left_unread = not self.is_remote  # A reset over TCP does not prove that.

    def _on_event(self, events: int) -> None:
        if events & WRITABLE:
            self._flush()
        if events != WRITABLE:
            try:
                self._read()
            except Exception as error:
                self._on_exception(error)

    def _on_exception(self, error: Exception) -> None:
        if self.on_fault is None:
            raise error
        self.on_fault(error)

    def _read(self) -> bool:
        try:
            io = self._reactor.keeping_gil
            data = io.recv(self._socket) if io else self._socket.recv(wire.READ_SIZE)
            batch = self._parser.feed(data)
        except BlockingIOError:
            return False
        except OSError as error:
            self._on_error(error)
            data = b""
        if not data:
            self.close()
            return False
        for message in batch:
            if type(message) is not Response:
                self.on_message(message)
            elif asked := self._requests.pop(message.token, None):
                asked[1](read_answer(asked[0], message))
        return True

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if self.closed:
            return
        if self._behind > _FAR_BEHIND:
            batch = [message for message in batch if type(message) not in _EXPENDABLE]
        try:
            frame = wire.encode(batch) if batch else b""
        except Exception as error:
            self._on_exception(error)
            return
        if frame:
            self._unsent.append([frame])
        self._write(self._reactor.keeping_gil)
        if self._unsent:
            self._behind += len(frame)
            stops_reading = self.is_server and self._behind > _FAR_BEHIND
            events = WRITABLE if stops_reading else READABLE | WRITABLE
        else:
            self._behind, events = 0, READABLE
        if events != self._events:
            self._events = events
            self.unmuter()()

    def _write(self, io: GilKeepingIO | None) -> None:
        """Write what fits. Without `io`, it can be interrupted at any point and called again."""
        unsent = self._outbox
        while unsent:
            progress = unsent[0]
            rest = progress[0]
            if len(progress) > 1:
                rest = memoryview(rest)[sum(progress[1:]) :]
            if rest:
                try:
                    if io:
                        progress.append(io.send(self._socket, rest))
                    else:
                        atomic.record_result(progress, self._socket.send, rest, wire.SEND_FLAGS)
                except BlockingIOError:
                    return
                except OSError as error:
                    self._on_error(error)
                    unsent.clear()  # The peer is gone. A read reports that, after its last data.
                    return
                if progress[-1] < len(rest):
                    return
            unsent.popleft()


def read_answer(request: Any, response: Response) -> Any:
    """The body of the response, as the type that this class of request declares."""
    return msgspec.convert(response.body, _answer_type(request))


@cache
def _answer_type(request: Any) -> Any:
    return get_args(request.__orig_bases__[0])[0]


def serve(
    reactor: Reactor,
    listener: socket.socket,
    on_accept: Callable[[Any], object],
    on_shortage: Callable[[OSError], object] = ignore,
    accept: Callable[[socket.socket], object] = sockets.accept,
    refuser: Refuser | None = None,
) -> None:
    """Accept connections. Without descriptors for them it pauses, and they wait in the backlog.

    `on_shortage` is told when such a pause begins, and not again until somebody was accepted.
    A `refuser` ends their wait if the shortage lasts.
    """
    fd, is_short = listener.fileno(), False

    def on_readable(_: int) -> None:
        nonlocal is_short
        try:
            accepted = accept(listener)
        except OSError as error:
            reactor.unwatch(fd)
            reactor.call_later(sockets.RETRY_DELAY, reactor.watch, fd, on_readable)
            if not is_short:
                is_short = True
                on_shortage(error)
            if refuser:
                refuser.on_shortage(error, partial(sockets.accept, listener))
        else:
            is_short = False
            if refuser:
                refuser.on_accepted()
            if accepted:
                on_accept(accepted)

    reactor.watch(fd, on_readable)
