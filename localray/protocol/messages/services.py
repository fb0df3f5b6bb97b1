"""Requests to control that need no joining, so that tools can make them too."""

from typing import Any

from localray.protocol.messages.base import Message, Request
from localray.protocol.messages.nodes import NodeStatus
from localray.protocol.specs import NodeInfo
from localray.protocol.values import Failure, Record


class ListNodes(Request[list[NodeStatus]]):
    pass


class AwaitNode(Request[NodeInfo]):
    """Answered once the node has joined, or if `dead`, once it is known to be dead.

    A connection waits for one node at a time: its next such request replaces this one.
    """

    node: bytes
    dead: bool = False


class StopNodes(Request[None]):
    """End these nodes in good order. Those that are dead or unknown are passed over."""

    nodes: list[bytes]
    reason: str


class StopCluster(Message):
    """The connection closes when control has cleaned up."""


class Dismissed(Message):
    """Control, a daemon or an actor to its peer, just before it hangs up: the reason."""

    text: str


class KeyValueGet(Request[bytes | None]):
    namespace: bytes
    key: bytes


class KeyValuePut(Request[bool | Failure]):
    """The answer says whether the key existed, or that the store is full."""

    namespace: bytes
    key: bytes
    value: bytes
    overwrite: bool


class KeyValueDelete(Request[int]):
    namespace: bytes
    key: bytes
    as_prefix: bool


class KeyValueList(Request[list[bytes]]):
    namespace: bytes
    prefix: bytes


class SubscribeToErrors(Request[None]):
    """From the answer on, this connection gets each ClusterError."""


class ClusterError(Message):
    kind: str
    text: str
    time: float


class SetDelay(Request[None]):
    """A fault: control holds back each message of this type, and those behind it."""

    kind: str
    seconds: float


class Inspect(Request[list[dict[str, Any]]]):
    """Rows about "actors", "workers", "jobs", "objects" or "pending" demands."""

    kind: str


class TaskCount(Record):
    """How many attempts of one name are in one state."""

    name: str
    state: str
    is_retry: bool
    count: int


class CountTasks(Request[list[TaskCount]]):
    """To control, which adds what each client has unfinished to its tally of ended attempts."""


class TaskHistory(Message):
    """Client to control, now and then: its ended attempts. `protocol/history.py` encodes them."""

    records: bytes
    count: int
    envs: dict[str, str]  # The runtime environments that the records name, by their digests.
    caller: bytes = b""  # Of unfinished calls.
    failed: tuple[bytes, ...] = ()  # The calls among them whose output is worth keeping.
    counts: tuple[TaskCount, ...] = ()  # Of the records, with `enable_metrics_collection`.


class ListTasks(Request[list[TaskHistory]]):
    """To control, which adds what each client has unfinished to the history that it keeps."""


class TaskNews(Record):
    seen: int  # For the next request.
    ended: list[TaskHistory]
    has_gap: bool  # Some batches were dropped before they could be seen.
    unfinished: list[TaskHistory]  # One for each client that answered.
    silent: list[bytes]  # The others.


class FollowTasks(Request[TaskNews]):
    """ListTasks without the first `seen` batches of history."""

    seen: int
