"""Bytes on a connection: an opening, then frames. A frame is a length and a batch of messages."""

import socket
import sys
from collections.abc import Callable, Sequence
from importlib.util import source_hash
from struct import Struct
from typing import Union

import msgspec

from localray.protocol import messages, project, specs, values
from localray.protocol.messages import Message

PROTOCOL = 3
MAX_FRAME = 2**31 - 1
READ_SIZE = 2**16

# A program may have restored SIGPIPE's default action, which would end it.
SEND_FLAGS: int = getattr(socket, "MSG_NOSIGNAL", 0)

# Pickled code only loads on the same minor version of Python. This layout must never change.
MAGIC = b"localray"
PREAMBLE = MAGIC + bytes([PROTOCOL, *sys.version_info[:2]])

# In a worker's stdout or stderr, this and the rest of its line name the source of what follows.
SOURCE_MARK = b"\0localray source: "
CALL_SOURCE = b"\t"  # A source that is this and an id in hex is a call. No name starts with it.

# An older msgspec raises TypeError for a key that is itself a map.
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError)
_LENGTH = Struct("<I")
_TYPES = tuple(
    cls for cls in vars(messages).values() if isinstance(cls, type) and issubclass(cls, Message)
)
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytes | bytearray], list[Message]] = msgspec.msgpack.Decoder(
    list[Union[_TYPES]]  # type: ignore[valid-type]  # noqa: UP007
).decode


def _digest_schemas() -> bytes:
    """Two builds can have one version number and different messages, which this tells apart."""
    members = (
        cls for module in (messages, project, specs, values) for cls in vars(module).values()
    )
    structs = (cls for cls in members if isinstance(cls, type) and issubclass(cls, msgspec.Struct))
    schemas = {(cls.__name__, *cls.__struct_fields__) for cls in structs}
    return source_hash(repr(sorted(schemas)).encode())  # hashlib would load OpenSSL.


SCHEMAS = _digest_schemas()
OPENING = PREAMBLE + SCHEMAS  # What each end of a connection writes first.


class ProtocolError(ConnectionError):
    """The peer does not speak our protocol."""


class Mismatch(ProtocolError):
    """The peer is a localray process of another version, or with another setting."""


def encode(batch: Sequence[Message]) -> bytes:
    body = _encode(batch)
    if len(body) <= MAX_FRAME:
        return _LENGTH.pack(len(body)) + body
    if len(batch) == 1:
        raise ProtocolError(f"A message of {len(body):,} bytes exceeds {MAX_FRAME:,}.")
    del body
    return encode(batch[: len(batch) // 2]) + encode(batch[len(batch) // 2 :])


def decode_lone(data: bytes) -> Message | None:
    """The message, if the data is exactly one frame of one message."""
    if len(data) < 4 or _LENGTH.unpack_from(data)[0] != len(data) - 4:
        return None
    try:
        batch = _decode(data[4:])
    except _MALFORMED:
        return None
    return batch[0] if len(batch) == 1 else None


class Parser:
    """Turns received bytes, however they were split, into messages."""

    __slots__ = ("_partial", "_needed", "_greeted")

    def __init__(self) -> None:
        self._partial = bytearray()
        self._needed = len(PREAMBLE)  # Parsing again is pointless until there are this many.
        self._greeted = False

    def is_between_frames(self) -> bool:
        return not self._needed

    def feed(self, data: bytes | bytearray) -> list[Message]:
        start = 0
        if self._needed:
            self._partial += data
            if len(self._partial) < self._needed:
                return []
            data, self._partial, self._needed = self._partial, bytearray(), 0
            if not self._greeted:
                check_preamble(data[: len(PREAMBLE)])
                if len(data) < (start := len(OPENING)):
                    self._partial, self._needed = bytearray(data), start
                    return []
                check_schemas(data[len(PREAMBLE) : start])
                self._greeted = True

        batch: list[Message] = []
        size = len(data)
        while start < size:
            end = body = start + 4
            if body <= size:
                end += _LENGTH.unpack_from(data, start)[0]
            if end > size:
                if end - body > MAX_FRAME:
                    raise ProtocolError(f"A frame of {end - body:,} bytes exceeds {MAX_FRAME:,}.")
                self._partial += data[start:]
                self._needed = end - start
                break
            try:
                batch += _decode(data[body:end])
            except _MALFORMED as error:
                raise ProtocolError(f"A frame is malformed: {error}.") from None
            start = end
        return batch


def check_schemas(theirs: bytes | bytearray) -> None:
    if theirs != SCHEMAS:
        raise Mismatch(
            "The peer runs another build of localray, whose messages differ from this one's "
            f"({theirs.hex()} there, {SCHEMAS.hex()} here). Install the same on both, and restart "
            "the cluster."
        )


def check_preamble(theirs: bytes | bytearray) -> None:
    if not theirs.startswith(MAGIC):
        raise ProtocolError("The peer is not a localray process.")
    if theirs != PREAMBLE:
        versions = "protocol {} on Python {}.{}".format
        raise Mismatch(
            f"The peer speaks {versions(*theirs[-3:])}, and this process "
            f"{versions(*PREAMBLE[-3:])}. Use the same localray and Python on both."
        )
