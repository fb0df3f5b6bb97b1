"""A connection to another host, with TLS under its frames."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from localray.core import atomic
from localray.core.system import READABLE
from localray.protocol import wire
from localray.protocol.messages import Message
from localray.protocol.peer import ignore
from localray.transport.connection import Connection
from localray.transport.remote import RemoteConnection
from localray.transport.tls import PIECE, Session
from localray.transport.tls_socket import TlsSocket, send_answer

if TYPE_CHECKING:
    from localray.transport.keeping_gil import GilKeepingIO


class TlsConnection(RemoteConnection):
    """The handshake has no timeout, since an actor answers it only between calls.

    `send_now` and `peek` work, and may be interrupted anywhere, as on any connection.
    """

    _session: Session | None = None

    def peek(self, *, may_sleep: bool) -> tuple[Message | None, Callable[[], object]]:
        message, consume = super().peek(may_sleep=may_sleep)
        if message and self._session:
            consume = atomic.joined(consume, self._session.peeked.clear)
        return message, consume

    def unmuter(self) -> Callable[[], object]:
        if not self._session:
            return ignore
        # Until the handshake has ended, room in the socket is of no use.
        events = self._events if self._session.is_established else READABLE
        return partial(self._reactor.watch_for, self._socket.fileno(), events)

    def was_cut(self) -> bool:
        return bool(self._session and self._session.failure) or super().was_cut()

    def _attach(self, sock: socket.socket) -> None:
        assert isinstance(sock, TlsSocket), "no socket of an encrypted cluster stays plain"
        sock, self._session = sock.unwrap()
        self._outbox = deque()
        self._parser = parser = _DecryptingParser(sock, self._session, self._on_established)
        self._decode_lone = parser.decode_lone
        super()._attach(sock)

    def _on_established(self) -> None:
        self.unmuter()()
        self._flush()

    def _on_error(self, error: OSError) -> None:
        super()._on_error(error)
        if self._session and self._session.failure:
            self.error = self._session.failure  # It is the cause of any other.

    def _write(self, io: GilKeepingIO | None) -> None:
        """Encrypt a piece whenever the last has left. A frame is unsent until all of it has."""
        session, unsent, outbox = self._session, self._unsent, self._outbox
        if not (session and session.is_established):
            return
        while unsent:
            if self.error or session.failure:  # A read reports that, after the peer's last data.
                unsent.clear()
                return
            progress = unsent[0]
            if len(progress) == 1 and len(progress[0]) <= PIECE:
                piece, is_last = progress[0], True
            else:
                rest = memoryview(progress[0])[sum(progress[1:]) :]
                piece, is_last = rest[:PIECE], len(rest) <= PIECE
            if outbox:
                is_last = not piece
            elif piece:
                records: list[bytes] = []
                additions = session.encrypt_once(piece), (records,), (len(piece),)
                atomic.extend_each((records, outbox, progress), additions)
            Connection._write(self, io)
            if outbox:
                return
            if is_last:
                unsent.popleft()


class _DecryptingParser(wire.Parser):
    def __init__(
        self, sock: socket.socket, session: Session, on_established: Callable[[], object]
    ) -> None:
        super().__init__()
        self._socket = sock
        self._session = session
        self._on_established: Callable[[], object] | None = on_established

    def is_between_frames(self) -> bool:
        # No frame, not even the opening, comes before the handshake has ended.
        return not (self._needed or self._session.peeked)

    def decode_lone(self, data: bytes) -> Message | None:
        record = self._session.peek(data)
        return wire.decode_lone(bytes(record)) if record else None

    def feed(self, data: bytes | bytearray) -> list[Message]:
        session = self._session
        text = b"" if session.failure else session.decrypt(data)
        if session.answer or session.failure:
            send_answer(self._socket, session)
        if session.failure and not text:
            raise session.failure
        if self._on_established and session.is_established:
            on_established, self._on_established = self._on_established, None
            on_established()
        return super().feed(text)
