"""A node's store: between its daemon and its clients, other daemons and control."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.specs import NodeInfo
from localray.protocol.values import Failure, Record


class Place(Record, tag=2):
    """Where a blob is: at an offset of the arena, or in a file."""

    offset: int = 0
    path: bytes = b""
    cold: bool = False  # The arena has no pages there yet, and may be refused them.


class JoinStore(Request[bool | Failure]):
    """First. The answer says whether the node has an arena, or keeps all blobs in files.

    After a failure the client hangs up, and may try again.
    """

    name: str  # So that a full store can say who uses it.
    client: bytes = b""  # The id that its notes will carry.


class Allocate(Request[Place | Failure]):
    """The blob is pinned for its writer."""

    id: bytes
    size: int
    arena_failed: bool = False  # A second try, after shared memory ran out.
    has_stamp: bool = False  # The size includes a stamp, which the writer puts last.


class Slab(Record):
    """A range of the arena that one client may fill with blobs, from the front, without asking."""

    number: int
    offset: int
    size: int
    cold: bool  # It may lack pages. Its writer gets all of them before the first blob.


class Reserve(Request[Slab | None]):
    """It never causes a spill: a store that is nearly full answers None."""

    size: int


class ReturnSlab(Message):
    """The client will write no more to this slab."""

    slab: int


class Note(Message):
    """Client to daemon, through the pipe that `store/notes.py` explains. It has no answer."""

    client: bytes


class Written(Note):
    """A whole blob and its stamp are at the front of what was left of this slab."""

    slab: int
    id: bytes
    size: int
    announcer: bytes  # The client that will tell control of it: its writer, or a call's caller.
    call: bytes  # The call whose result it is, if it is one.


class Using(Note):
    """Pins blobs, under numbers of the client's choice. A pin counts if the stamp outlasts this."""

    uses: list[tuple[int, bytes]]


class StopUsing(Note):
    """Ends those pins. A number that is unknown, or that comes twice, does no harm."""

    uses: list[int]


class Audit(Request[list[bytes]]):
    """Daemon to control: free those of these blobs that their announcer will never announce.

    The answer lists those that are still in doubt, because their calls are unfinished.
    """

    announcer: bytes
    calls: dict[bytes, bytes]  # By blob.


class FindUnfinished(Request[list[bytes]]):
    """Control to a client. The answer follows every announcement that is due by then."""

    calls: list[bytes]


class Seal(Message):
    """The blob is fully written. One that is unpinned before this is discarded."""

    id: bytes


class Pin(Request[Place | Failure | None]):
    """The blob stays put until Unpin or the client's end. The answer is None if no node has it."""

    id: bytes
    size: int
    may_pull: bool = True  # From another node.
    origin: bytes = b""  # The node to try first.


class Unpin(Message):
    id: bytes


class ReadBlob(Request[bool | Failure]):
    """On a stream. After the answer True come the bytes. False means that there is no copy."""

    id: bytes
    size: int
    may_pull: bool = True
    origin: bytes = b""


class WriteBlob(Request[bool | Failure]):
    """On a stream. After the answer True the asker sends the bytes, and is answered again."""

    id: bytes
    size: int
    announcer: bytes


class DescribeStore(Request[str]):
    """For the message of a write that found the disk full."""


class Locate(Request[list[NodeInfo]]):
    """Daemon to control: the living nodes that have a blob."""

    id: bytes
    origin: bytes  # It counts as one of them if the blob has not been announced yet.


class AddCopy(Message):
    """Daemon to control, when it has pulled a blob."""

    id: bytes


class Free(Message):
    """Control to daemon, when a blob has no holder left."""

    id: bytes
