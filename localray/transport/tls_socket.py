"""A socket that speaks TLS, for threads that read and write their own sockets."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any, NoReturn

from localray.core import locks
from localray.protocol import wire
from localray.protocol.handshake import Target
from localray.protocol.specs import Identity
from localray.transport.tls import PIECE, RECORD, Bytes, Session

_WHOLE, _PEEK = int(socket.MSG_WAITALL), int(socket.MSG_PEEK)
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_send, _recv = socket.socket.send, socket.socket.recv  # These bypass TLS.


class TlsSocket(socket.socket):
    """Unlike with an `ssl.SSLSocket`, one thread may read it while others write or shut it down.

    Reading drives the handshake, and what is sent before its end is kept. So TLS adds no wait of
    its own, however busy the peer is. After an interrupt, the socket must be closed.
    """

    def __init__(
        self, sock: socket.socket, identity: Identity, target: Target, *, is_caller: bool
    ) -> None:
        """Takes over `sock`, even if this raises."""
        with sock:
            self._session = Session(identity, target, is_caller=is_caller)
            timeout = sock.gettimeout()
            super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        self.settimeout(timeout)
        self._session_lock = locks.plain()  # Nobody waits for the network while holding it.
        self._writing_lock = locks.plain()  # Records must leave in the order that they were made.
        self._early: list[bytes] | None = []  # What was sent during the handshake.
        self._unsent: Bytes = b""  # The rest of the piece that `send` has begun.
        self._piece_size = 0
        self._unread = b""
        send_answer(self, self._session)

    def unwrap(self) -> tuple[socket.socket, Session]:
        """For a new owner, before anything has been sent."""
        return socket.socket(self.family, self.type, self.proto, self.detach()), self._session

    def has_unread(self) -> bool:
        """Whether it holds text that a poll cannot see. Reads of `READ_SIZE` never leave any."""
        return bool(self._unread)

    def send(self, data: Bytes, flags: int = 0, /) -> int:  # type: ignore[override]
        """After BlockingIOError, the next thing to be sent must start with the same data."""
        with self._writing_lock:
            if self._early is not None:
                self._early.append(bytes(data))
                return len(data)
            if not self._unsent:
                piece = data if len(data) <= PIECE else memoryview(data)[:PIECE]
                self._unsent, self._piece_size = self._encrypt(piece), len(piece)
            while (count := _send(self, self._unsent, flags)) < len(self._unsent):
                self._unsent = memoryview(self._unsent)[count:]
            self._unsent = b""
            return self._piece_size

    def sendall(self, data: Bytes, flags: int = 0, /) -> None:  # type: ignore[override]
        with self._writing_lock:
            if self._early is None:
                self._write_all(data, flags)
            else:
                self._early.append(bytes(data))

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        text, session = self._unread, self._session
        # A record that came in part earlier adds to the text, so this reads that much less.
        most = size - RECORD if size > 2 * RECORD else RECORD
        while not text or (flags & _WHOLE and len(text) < size):
            if session.failure:
                raise session.failure
            if not (data := _recv(self, most, flags & _DONT_WAIT)):
                break
            with self._session_lock:
                self._unread = text = text + session.decrypt(data)
            if self._early is not None or session.failure:
                self._answer()
        if not flags & _PEEK:
            self._unread = text[size:]
        return text[:size]

    def recv_into(self, memory: memoryview, size: int = 0, flags: int = 0) -> int:  # type: ignore[override]
        """It returns as soon as it has anything, even with MSG_WAITALL."""
        size = size or len(memory)
        if size < 2 * RECORD or self._unread or self._early is not None:
            text = self.recv(min(size, PIECE), flags & _DONT_WAIT)
            memory[: len(text)] = text
            return len(text)
        session, count = self._session, 0
        while not count:
            if session.failure:
                raise session.failure
            if not (data := _recv(self, min(size - RECORD, PIECE), flags & _DONT_WAIT)):
                break
            with self._session_lock:
                count = session.decrypt_into(data, memory)
            if session.failure:
                self._answer()
        return count

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("This call would bypass TLS.")

    dup = sendfile = sendmsg = sendto = _refuse
    recvfrom = recvfrom_into = recvmsg = recvmsg_into = _refuse

    def _encrypt(self, data: Bytes) -> bytes:
        with self._session_lock:
            if self._session.failure:
                raise self._session.failure
            return self._session.encrypt(data)

    def _write_all(self, data: Bytes, flags: int) -> None:
        for start in range(0, len(data), PIECE):
            super().sendall(self._encrypt(memoryview(data)[start : start + PIECE]), flags)

    def _answer(self) -> None:
        session = self._session
        send_answer(self, session)
        if self._early is not None and session.is_established:
            # If the peer has gone, the next read says so, after its last data.
            with self._writing_lock, suppress(OSError):
                early, self._early = self._early, None
                self._write_all(b"".join(early), wire.SEND_FLAGS)


def send_answer(sock: socket.socket, session: Session) -> None:
    """After a failure, this also makes the socket readable, so that its owner comes to hear."""
    answer, session.answer = session.answer, b""
    if answer:
        with suppress(OSError):  # A new socket has room for a handshake. An alert is a courtesy.
            _send(sock, answer, wire.SEND_FLAGS | _DONT_WAIT)
    if session.failure:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
