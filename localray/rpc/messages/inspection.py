"""Surveys: anyone asks control, which asks each node or client and joins their answers.

Whoever does not answer in time is left out, so a frozen process cannot hang a tool.
"""

from localray.rpc.messages.base import Request
from localray.rpc.values import Record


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


class ReadLog(Request[list[LogPiece | None]]):
    """The one item is None if the node has no such log."""

    node: bytes
    name: str
    offset: int | None  # None for the last `lines` lines.
    lines: int = 0
