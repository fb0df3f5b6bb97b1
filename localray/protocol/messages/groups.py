"""Placement groups."""

from localray.protocol.messages.base import Request
from localray.protocol.specs import GroupSpec
from localray.protocol.values import Record


class GroupStatus(Record):
    spec: GroupSpec
    job: bytes
    state: str
    nodes: list[bytes]  # For each bundle. Empty for one that is not placed.
    scheduling_state: str
    attempts: int
    latency: float  # Seconds from the request to the reservation, or 0 until then.


class CreateGroup(Request[bool]):
    """Client to control. The answer is False if the name is taken."""

    spec: GroupSpec
    when_ready: bool = False  # Answer as to AwaitGroup instead.


class AwaitGroup(Request[bool]):
    """Client to control. Answered once every bundle is reserved, or with False if never."""

    group: bytes


class RemoveGroup(Request[None]):
    group: bytes


class FindGroup(Request[GroupSpec | None]):
    name: str


class ListGroups(Request[list[GroupStatus]]):
    group: bytes = b""  # Only this one.
