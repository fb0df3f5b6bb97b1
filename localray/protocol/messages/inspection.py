"""Surveys: anyone asks control, which asks each node or client and joins their answers.

Whoever does not answer in time is left out, so a frozen process cannot hang a tool.
"""

from typing import Literal

from localray.core.resources import Amounts
from localray.protocol.messages.base import Message, Request
from localray.protocol.values import Record


class GpuUsage(Record):
    """A figure that the driver does not report is None."""

    id: str
    name: str
    percent: float | None
    memory_used: int | None
    memory_total: int | None


class StoreUsage(Record):
    used: int
    capacity: int
    spilled: int
    objects: int


class NodeUsage(Record):
    """Processors and memory are those of the node's host or container. Sizes are in bytes."""

    node: bytes
    cpu_percent: float
    memory_used: int
    memory_total: int
    gpus: list[GpuUsage]
    store: StoreUsage


class MeasureNodes(Request[list[NodeUsage]]):
    pass


class LogInfo(Record):
    node: bytes
    name: str
    size: int


class ListLogs(Request[list[LogInfo]]):
    node: bytes = b""  # Or else all.


class LogPiece(Record):
    data: bytes
    end: int  # The offset to go on from.
    start: int = 0  # The offset of the first byte that has not been dropped.


class ReadLog(Request[list[LogPiece | None]]):
    """The one item is None if the node has no such log."""

    node: bytes
    name: str
    offset: int | None  # None for the end.
    call: bytes = b""  # Only this call's lines of a worker's output. Offsets then count only those.


class Frame(Record):
    file: str
    line: int
    function: str
    source: str


class ThreadStack(Record):
    name: str
    frames: list[Frame]  # The outermost first.


class ProcessStack(Record):
    process: bytes
    running: list[str]  # The names of its calls, if it could say.
    threads: list[ThreadStack]


class DumpStacks(Request[list[ProcessStack]]):
    """For these clients. One whose GIL is held cannot answer."""

    clients: list[bytes]


class ForceStacks(Request[list[ProcessStack]]):
    """For the nodes, which need no help from these workers' interpreters."""

    workers: list[bytes]


class Pinned(Record):
    node: bytes
    blob: bytes
    size: int
    reader: str
    client: bytes  # Empty for a transfer.


class ListPins(Request[list[Pinned]]):
    """For the nodes: the blobs that processes have mapped."""


class Use(Record):
    """A reason for a client's hold that is not a ref in the program's hands."""

    client: bytes
    held: bytes
    call: str
    is_lineage: bool  # Or else the call is unfinished.


class ListUses(Request[list[Use]]):
    """For the clients."""


class MetricValues(Record):
    name: str
    kind: str
    description: str
    tag_keys: tuple[str, ...]
    boundaries: tuple[float, ...]
    # The values of the tags, and the metric's value or sum followed by each bucket's count.
    series: list[tuple[tuple[str, ...], list[float]]]


class ProcessMetrics(Record):
    reporter: bytes  # Clients that share a process all give the same.
    metrics: list[MetricValues]


class ListMetrics(Request[list[ProcessMetrics]]):
    """For the clients."""


class DepositMetrics(Message):
    """Client to control: all its values, when some have changed. Each field packs MetricValues."""

    reporter: bytes
    totals: bytes
    gauges: bytes = b""


class FlushMetrics(Request[None]):
    """For the clients of a job that is ending, or for all. Each first deposits what is new."""

    job: bytes = b""


class ScrapeMetrics(Request[list[DepositMetrics]]):
    """Control answers with the deposits that it has, after a FlushMetrics."""


class ShowStatus(Message):
    """Client to control: at a publication's start and end, and before it answers ListStatuses."""

    number: int
    section: str
    rows: bytes  # As JSON.
    trouble: str = ""  # Why there are no rows this time.
    is_last: bool = False


class Status(Record):
    client: bytes
    job: bytes
    number: int
    section: str
    rows: bytes
    trouble: str
    # A silent one's process does not answer, and an orphaned one's ended without closing it.
    standing: Literal["open", "silent", "closed", "orphaned"] = "open"


class ListStatuses(Request[list[Status]]):
    """Control answers with all that it has, after asking the clients that have open ones."""


class OpenCall(Record):
    """An unfinished call, as its caller sees it."""

    id: bytes
    name: str
    missing: list[bytes]  # The arguments that are not ready.
    task_queue: int = 0  # A task's.
    actor: bytes = b""
    in_order: bool = False  # It goes to its actor only after the caller's earlier calls.
    group: str = ""  # Of the actor's threads or loops.
    worker: bytes = b""  # Once it has been sent.


class Wait(Record):
    """A `get`, a `wait` or an `await` in progress."""

    call: bytes  # Empty in a driver.
    objects: list[bytes]  # Those that are not ready.
    needed: int
    is_binding: bool  # It has no timeout, and the call cannot go on without it.
    holds_thread: bool


class Activity(Record):
    client: bytes
    submitted: list[OpenCall]  # Oldest first.
    running: list[bytes]
    waits: list[Wait]


class ListActivities(Request[list[Activity]]):
    """For the clients."""


class Holder(Record):
    name: str  # Empty for the lease of a task, since control does not know which one runs.
    worker: bytes
    resources: Amounts


class Shortage(Record):
    """A caller's task queue, or an actor, that waits for resources or for a worker to start."""

    client: bytes
    task_queue: int
    actor: bytes
    resources: Amounts
    group: bytes
    reason: str  # Empty if it only waits for running tasks.
    is_feasible: bool
    holders: list[Holder]


class ActorFacts(Record):
    id: bytes
    name: str
    state: str
    worker: bytes
    missing: list[bytes]  # The constructor's arguments that are not ready.
    is_async: bool
    concurrency: dict[str, int]


class Allocation(Record):
    shortages: list[Shortage]
    actors: list[ActorFacts]  # The living.
    groups: list[tuple[bytes, str]]  # Each pending placement group, and why it is.


class DescribeAllocation(Request[Allocation]):
    """Control answers this itself."""
