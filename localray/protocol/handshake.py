"""How the two ends of a TCP connection prove that they hold the cluster's token. No I/O.

    listener ─▶ caller      its greeting: versions and a fresh nonce
    caller ─▶ listener      its greeting, whom it wants, and a proof
    listener ─▶ caller      a verdict, and a proof

A proof is an HMAC of the prover's role and all that was said, so it fits no other connection.
Every part has a fixed size: nothing that a stranger sends is decoded, or decides how much is read.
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
_TARGET = Struct(f"{NodeID.size() + 1}p32p")
_PROOF_SIZE = 32
_ACCEPTED, _REFUSED = b"+", b"-"

_Steps = Generator[int, bytes, None]  # Yields how many bytes it needs next, and is sent them.


class Target(NamedTuple):
    """Whom the caller wants: the owner of a Unix socket on a node, or control."""

    node: bytes
    name: bytes


class Handshake:
    """One end. Send `outgoing` after each step, even one that raises. It is over when none is
    `wanted`. The end that is given a target is the caller.
    """

    def __init__(self, token: bytes, target: Target | None = None) -> None:
        self.target = target or Target(b"", b"")
        self.outgoing = b""
        self._token = token
        self._greeting = _GREETING.pack(wire.PREAMBLE, __version__.encode(), os.urandom(32))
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
        claim = self._greeting + _TARGET.pack(*self.target)
        self.outgoing = claim + self._proof(b"caller", theirs + claim)
        if (yield len(_ACCEPTED)) != _ACCEPTED:
            raise AuthenticationError("The cluster refused this process's token.")
        if not hmac.compare_digest((yield _PROOF_SIZE), self._proof(b"listener", theirs + claim)):
            raise AuthenticationError("The peer does not hold this process's token.")

    def _answer(self) -> _Steps:
        self.outgoing = self._greeting
        theirs = yield from _read_greeting()
        target = yield _TARGET.size
        said = self._greeting + theirs + target
        if not hmac.compare_digest((yield _PROOF_SIZE), self._proof(b"caller", said)):
            self.outgoing = _REFUSED
            raise AuthenticationError("The peer does not hold the token.")
        self.target = Target(*_TARGET.unpack(target))
        self.outgoing = _ACCEPTED + self._proof(b"listener", said)

    def _proof(self, role: bytes, said: bytes) -> bytes:
        return hmac.digest(self._token, role + said, "sha256")


def _read_greeting() -> Generator[int, bytes, bytes]:
    magic = yield len(wire.MAGIC)
    if magic != wire.MAGIC:
        raise wire.ProtocolError("The peer is not a localray process.")
    greeting = magic + (yield _GREETING.size - len(magic))
    preamble, padded, _ = _GREETING.unpack(greeting)
    wire.check_preamble(preamble)
    if (version := padded.rstrip(b"\0")) != __version__.encode():
        raise wire.ProtocolError(
            f"The peer runs localray {repr(version)[2:-1]}, and this process {__version__}. "
            "Install the same on both."
        )
    return greeting
