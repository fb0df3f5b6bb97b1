"""Emptying a node before it ends."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.values import Record


class DrainNodes(Request[str]):
    """Anyone to control. The answer is why nothing was done, or else empty.

    Nodes that are dead or unknown are passed over.
    """

    nodes: list[bytes]
    reason: str
    seconds: float  # Until the deadline. It may be infinite.
    only_if_idle: bool = False


class DrainStatus(Record):
    reason: str
    seconds: float
    remaining: str  # What still keeps the node, in words.


class Draining(Message):
    """Control to clients, when it changes: the nodes that drain, and the seconds left to each."""

    nodes: dict[bytes, float]


class Move(Message):
    """Control to an actor's client: finish the calls that have begun, and exit."""

    patience: float  # For this long it may go on serving, to find a good moment.


class Moved(Message):
    """Actor to control, before it exits: it has answered every call that it began."""


class IsWritten(Request[bool]):
    """Control to daemon. A blob is announced before it is written, so it may not be whole yet."""

    id: bytes


class TakeCopy(Request[bool]):
    """Control to daemon: pull this blob. The answer says whether the store has it now."""

    id: bytes
    sizes: tuple[int, ...]  # As in its descriptor.


class AuditNow(Request[bool]):
    """Control to daemon. The answer says whether control knows of every blob in the store."""
