"""Submitted jobs. Control only passes their requests on, to the job server beside it."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.values import Record


class JobAnswer(Record):
    status: int  # As in HTTP.
    body: bytes  # JSON, or else the text of a refusal.


class JobCall(Request[JobAnswer | None]):
    """Anyone to control, and control to the job server: a request of the REST API.

    The answer is None if there is no job server, and the request was not to start one.
    """

    method: str
    path: str
    body: bytes = b""
    may_start: bool = True


class JobsUnfinished(Message):
    """The job server to control, whenever this changes. All these jobs would fail with its node."""

    count: int


class StopDriver(Request[bool]):
    """To control: end this job. The answer says whether it was running."""

    job: bytes


class Terminate(Message):
    """Control to a driver whose job was stopped, just before it hangs up."""
