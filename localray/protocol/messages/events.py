"""The event log, which control keeps."""

from typing import Literal

from localray.protocol.messages.base import Message, Request
from localray.protocol.values import Record

Subject = Literal["NODE", "JOB", "ACTOR", "WORKER"]
Severity = Literal["INFO", "WARNING", "ERROR"]


class Event(Record):
    number: int
    time: float  # Seconds since the epoch, on control's host.
    subject: Subject
    severity: Severity
    text: str
    facts: dict[str, str]  # The ids of what it concerns, such as "node_id".


class RecordEvent(Message):
    """To control, about what only the sender knows."""

    subject: Subject
    severity: Severity
    text: str
    facts: dict[str, str]


class ListEvents(Request[list[Event]]):
    pass
