"""How the two ends of a TCP connection prove that they hold the cluster's token. No I/O.

    listener ─▶ caller      its greeting: versions and a fresh nonce, and then its terms
    caller ─▶ listener      its greeting and terms, whom it wants, and a proof
    listener ─▶ caller      a verdict, and a proof

A proof is an HMAC of the prover's role and all that was said, so it fits no other connection.
Every part has a fixed size: nothing that a stranger sends is decoded, or decides how much is read.

The terms are a digest of the messages, and whether TLS follows. Nothing is negotiated: once the
proofs show that the terms are the peer's own, each end refuses any that differ from its own.
"""

import hmac
import os
from collections.abc import Generator
from struct import Struct
from typing import NamedTuple

from localray.core.ids import NodeID
from localray.core.version import __version__
from localray.exceptions import AuthenticationError
from localray.protocol import wire

# The layout of a greeting must never change, or a mismatch could not be named.
_GREETING = Struct(f"{len(wire.PREAMBLE)}s32s32s")
_TERMS = Struct(f"{len(wire.SCHEMAS)}s?")
_TARGET = Struct(f"{NodeID.size() + 1}p32p")
_PROOF_SIZE = 32
_ACCEPTED, _REFUSED = b"+", b"-"

_Steps = Generator[int, bytes, None]  # Yields how many bytes it needs next, and is sent them.


class Target(NamedTuple):
    """Whom the caller wants: the owner of a Unix socket on a node, or control."""

    node: bytes
    name: bytes

    def pack(self) -> bytes:
        return _TARGET.pack(*self)

    @classmethod
    def unpack(cls, data: bytes) -> "Target":
        return cls(*_TARGET.unpack(data))


class Handshake:
    """One end. Send `outgoing` after each step, even one that raises. It is over when none is
    `wanted`. The end that is given a target is the caller.
    """

    def __init__(self, token: bytes, target: Target | None = None, *, tls: bool = True) -> None:
        self.target = target or Target(b"", b"")
        self.outgoing = b""
        self._token = token
        self._greeting = _GREETING.pack(wire.PREAMBLE, __version__.encode(), os.urandom(32))
        self._greeting += _TERMS.pack(wire.SCHEMAS, tls)
        self._tls = tls
        self._received = b""
        self._steps = self._call() if target else self._answer()
        self.wanted = next(self._steps)

    def feed(self, data: bytes) -> None:
        """Takes at most `wanted` bytes. None means that the peer has hung up."""
        if not data:
            raise ConnectionResetError("It hung up during the handshake.")
        self._received += data
        self.wanted -= len(data)
        if not self.wanted:
            part, self._received = self._received, b""
            try:
                self.wanted = self._steps.send(part)
            except StopIteration:
                return

    def _call(self) -> _Steps:
        theirs = yield from _read_greeting()
        claim = self._greeting + self.target.pack()
        self.outgoing = claim + self._proof(b"caller", theirs + claim)
        if (yield len(_ACCEPTED)) != _ACCEPTED:
            raise AuthenticationError("The cluster refused this process's token.")
        if not hmac.compare_digest((yield _PROOF_SIZE), self._proof(b"listener", theirs + claim)):
            raise AuthenticationError("The peer does not hold this process's token.")
        self._check_terms(theirs)

    def _answer(self) -> _Steps:
        self.outgoing = self._greeting
        theirs = yield from _read_greeting()
        target = yield _TARGET.size
        said = self._greeting + theirs + target
        if not hmac.compare_digest((yield _PROOF_SIZE), self._proof(b"caller", said)):
            self.outgoing = _REFUSED
            raise AuthenticationError("The peer does not hold the token.")
        self.target = Target.unpack(target)
        self.outgoing = _ACCEPTED + self._proof(b"listener", said)
        self._check_terms(theirs)

    def _check_terms(self, greeting: bytes) -> None:
        schemas, tls = _TERMS.unpack_from(greeting, _GREETING.size)
        wire.check_schemas(schemas)
        if tls != self._tls:
            raise wire.Mismatch(tls_difference(cluster_has_tls=tls))

    def _proof(self, role: bytes, said: bytes) -> bytes:
        return hmac.digest(self._token, role + said, "sha256")


def tls_difference(*, cluster_has_tls: bool) -> str:
    if cluster_has_tls:
        return (
            "The cluster uses TLS, and this process has it turned off. Drop --no-tls, and unset "
            "LOCALRAY_TLS."
        )
    return (
        "The cluster was started with --no-tls, and this process insists on TLS. If you trust the "
        "network, set LOCALRAY_TLS=0, or pass --no-tls to `localray start`."
    )


def _read_greeting() -> Generator[int, bytes, bytes]:
    magic = yield len(wire.MAGIC)
    if magic != wire.MAGIC:
        raise wire.ProtocolError("The peer is not a localray process.")
    greeting = magic + (yield _GREETING.size - len(magic))
    preamble, padded, _ = _GREETING.unpack(greeting)
    wire.check_preamble(preamble)
    if (version := padded.rstrip(b"\0")) != __version__.encode():
        raise wire.Mismatch(
            f"The peer runs localray {repr(version)[2:-1]}, and this process {__version__}. "
            "Install the same on both."
        )
    return greeting + (yield _TERMS.size)
