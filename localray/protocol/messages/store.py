"""A node's store: between its daemon and its clients, other daemons and control."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.specs import NodeInfo
from localray.protocol.values import Failure, Record


class Place(Record, tag=2):
    """Where a blob is: at an offset of the arena, or in a file."""

    offset: int = 0
    path: bytes = b""
    cold: bool = False  # The arena has no pages there yet, and may be refused them.


class JoinStore(Message):
    """First, so that a full store can say who uses it."""

    name: str


class Allocate(Request[Place | Failure]):
    """The blob is pinned for its writer."""

    id: bytes
    size: int
    arena_failed: bool = False  # A second try, after shared memory ran out.


class Seal(Message):
    """The blob is fully written. One that is unpinned before this is discarded."""

    id: bytes


class Pin(Request[Place | Failure | None]):
    """The blob stays put until Unpin or the client's end. The answer is None if no node has it."""

    id: bytes
    size: int
    may_pull: bool = True  # From another node.


class Unpin(Message):
    id: bytes


class ReadBlob(Request[bool | Failure]):
    """On a stream. After the answer True come the bytes. False means that there is no copy."""

    id: bytes
    size: int
    may_pull: bool = True


class WriteBlob(Request[bool | Failure]):
    """On a stream. After the answer True the asker sends the bytes, and is answered again."""

    id: bytes
    size: int


class DescribeStore(Request[str]):
    """For the message of a write that found the disk full."""


class Locate(Request[list[NodeInfo]]):
    """Daemon to control: the living nodes that have a blob."""

    id: bytes


class AddCopy(Message):
    """Daemon to control, when it has pulled a blob."""

    id: bytes


class Free(Message):
    """Control to daemon, when a blob has no holder left."""

    id: bytes
