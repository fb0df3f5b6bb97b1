"""TLS 1.3 between hosts, from a caller to the process that it wants.

It starts after the token's handshake, which only admits and routes: a socket can be passed to a
worker, or relayed, and a TLS session cannot. Both ends show the cluster's one certificate, and
accept no other. That does not tell one worker from the next, so the caller's first record names its
target again, and nobody else answers it.

OpenSSL sees only buffers in memory. So the sockets keep their flags, their large reads and their
way of ending: neither end says goodbye, and a frame's length shows whether all of it has come.
"""

from __future__ import annotations

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from localray.core import shortages
from localray.protocol.handshake import Target
from localray.protocol.specs import Identity
from localray.protocol.wire import ProtocolError

RECORD = 2**14  # The most plain text in one record.
PIECE = 2**18  # Bytes to encrypt or decrypt at a time, which then stay in the CPU's cache.

Bytes = bytes | bytearray | memoryview


class TlsError(ProtocolError):
    """One end could not trust what it received. Nothing of that was used."""


class Session:
    """One end of a connection. It does no I/O, and only one thread at a time may use it.

    Send `answer` when the session is new, and whenever decrypting has left one. A failure is kept
    in `failure` and not raised, since the records before it are good.
    """

    def __init__(self, identity: Identity, target: Target, *, is_caller: bool) -> None:
        self.is_established = False
        self.failure: TlsError | None = None
        self.answer = b""  # A part of the handshake, or an alert.
        self.peeked: list[Any] = []  # The size of the data that `peek` was given, then its record.
        self._target = target.pack()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = _member_context(identity.certificate, identity.key, is_caller)
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=not is_caller)
        self._first_byte = bytearray(1)
        self.decrypt(b"")

    def encrypt(self, data: Bytes) -> bytes:
        self._ssl.write(data)
        return self._outgoing.read()

    def decrypt(self, data: Bytes) -> bytes:
        """The text of every record that these bytes complete."""
        parts: list[Bytes] = []
        try:
            if self.peeked:
                data = self._end_peek(data, parts)
            self._incoming.write(data)
            if not self.is_established:
                self._shake_hands()
            while self._incoming.pending and (part := self._ssl.read(RECORD)):
                parts.append(part)
        except ssl.SSLError as error:
            self._on_error(error)
        return b"".join(parts)

    def decrypt_into(self, data: Bytes, memory: memoryview) -> int:
        """As `decrypt`, once it is established. The memory must exceed the data by a record."""
        incoming, read, filled = self._incoming, self._ssl.read, 0
        incoming.write(data)
        try:
            while incoming.pending and (count := read(RECORD, memory[filled:])):
                filled += count  # type: ignore[operator]
        except ssl.SSLError as error:
            self._on_error(error)
        return filled

    # For a thread that Ctrl-C may stop. `ssl` looks for signals after OpenSSL has done its work, so
    # any call of it can take effect and still raise. These methods then see that from its buffers.

    def encrypt_once(self, data: Bytes) -> Iterator[bytes]:
        """Repeat this call until its result has been read, which runs no Python code."""
        if not self._outgoing.pending:
            self._ssl.write(data)
        return map(self._outgoing.read, (-1,))

    def peek(self, data: bytes) -> bytearray | None:
        """The text of a lone record. The data stays in the socket, and so comes to `decrypt` too.

        Whoever takes it from the socket instead must clear `peeked` in the same step. The record
        must have more than one byte, as one that starts a frame does.
        """
        self.peeked.extend(map(self._incoming.write, (data,)))
        try:
            record = self._open_record(is_begun=False)
        except ssl.SSLError as error:
            self._on_error(error)
            return None
        return None if self._incoming.pending else record

    def _open_record(self, *, is_begun: bool) -> bytearray:
        """Reading one byte first gives the length of the rest, which an interrupt would lose."""
        if not is_begun:
            self._ssl.read(1, self._first_byte)
        self.peeked.append(record := self._first_byte + bytes(rest := self._ssl.pending()))
        self._ssl.read(rest, memoryview(record)[1:])
        return record

    def _end_peek(self, data: Bytes, parts: list[Bytes]) -> Bytes:
        """Finish `peek`, wherever it stopped, and add its record. Returns the data that is new."""
        size, *record = self.peeked
        try:
            if not record:
                record = [self._open_record(is_begun=self._ssl.pending() > 0)]
            elif rest := self._ssl.pending():
                self._ssl.read(rest, memoryview(record[0])[1:])
        except ssl.SSLError as error:
            self._on_error(error)
        parts += record
        self.peeked.clear()
        return data[size:]

    def _shake_hands(self) -> None:
        try:
            self._ssl.do_handshake()
            if not self._ssl.server_side:
                self._ssl.write(self._target)
            elif self._ssl.read(RECORD) != self._target:
                self.failure = TlsError("TLS has refused a caller that wants another process")
                raise ssl.SSLError
            self.is_established = True
        finally:
            self.answer += self._outgoing.read()

    def _on_error(self, error: ssl.SSLError) -> None:
        if not (isinstance(error, ssl.SSLWantReadError) or self.failure):
            cause = "bytes were changed on the way"
            if not self.is_established:
                cause += ", or the peer has another token"
            detail = (getattr(error, "reason", None) or "no record").lower().replace("_", " ")
            self.failure = TlsError(f"TLS has ended the connection, because {cause} [{detail}]")
            self.answer += self._outgoing.read()


def prepare(identity: Identity) -> None:
    """Do now what takes descriptors and time. Forked children inherit the result."""
    for is_caller in (True, False):
        _member_context(identity.certificate, identity.key, is_caller)


@cache
def _member_context(certificate: bytes, key: bytes, is_caller: bool) -> ssl.SSLContext:
    context = new_context(ssl.PROTOCOL_TLS_CLIENT if is_caller else ssl.PROTOCOL_TLS_SERVER)
    load_identity(context, Identity(certificate, key))
    context.load_verify_locations(cadata=certificate.decode())
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # It is trusted, and is no authority.
    context.set_ecdh_curve("prime256v1")  # A system's first choice can take five times as long.
    if not is_caller:
        context.num_tickets = 0  # No session is resumed.
    return context


def new_context(side: int) -> ssl.SSLContext:
    """It trusts nobody yet. Peers are known by their keys, so their names are not checked."""
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    return context


def load_identity(context: ssl.SSLContext, identity: Identity) -> None:
    def load() -> None:
        with _as_path(identity.certificate) as certificate, _as_path(identity.key) as key:
            context.load_cert_chain(certificate, key)

    shortages.with_descriptors(load)


@contextmanager
def _as_path(text: bytes) -> Iterator[str]:
    """`ssl` reads keys only from files. A pipe leaves nothing behind, even if we are killed."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb", 0):
        with open(write_end, "wb") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{read_end}"
