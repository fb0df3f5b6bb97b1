"""How a caller gets workers, loses them, and stops what they run."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.receipts import Receipt
from localray.protocol.specs import Endpoint, Needs
from localray.protocol.values import Failure, Record


class WantLeases(Message):
    """Caller to control: this many more for one of its queues."""

    task_queue: int
    count: int
    needs: Needs
    depth: int
    name: str  # Of a waiting task, to explain a long wait.
    retriable: bool
    lag: float = 0  # How many seconds late the caller's reactor runs.


class Withdraw(Message):
    """Caller to control, when the queue is empty."""

    task_queue: int


class Granted(Message):
    """Control to caller."""

    task_queue: int
    lease: int
    worker: bytes
    endpoint: Endpoint


class Forfeited(Message):
    """Control to caller: a lease was lost before it had a worker, at the cost of one attempt."""

    task_queue: int
    failure: Failure


class Refused(Message):
    """Control to caller: the queue's tasks can never run."""

    task_queue: int
    failure: Failure


class Leased(Message):
    """Control to worker, before the caller hears of the lease."""

    lease: int
    needs: Needs
    depth: int
    lag: float = 0  # Of the caller.


class Recall(Message):
    """Control to worker: someone else waits for what this lease holds."""

    lease: int


class Blocked(Message):
    """Worker to control, as it starts or stops waiting for objects."""

    lease: int
    blocked: bool


class Retire(Message):
    """Control to worker: exit in good order."""


class RenewWorkers(Request[None]):
    """Client to control: give no later task of this job to a worker that exists now."""


class Verdict(Record):
    failure: Failure
    lease: int  # The one that the worker had when it died, or 0.
    counts: bool = False  # Against that lease's task, even if the worker had not read it.
    lapsed: tuple[int, ...] = ()  # Its last few leases that ended before their callers came.
    receipt: Receipt | None = None  # Of the last task that it read, where sockets do not tell.


class AskVerdict(Request[Verdict]):
    """Caller to control, when a worker's socket closes. Answered once the worker is dead."""

    worker: bytes


class WorkerLost(Message):
    """Control to the holder of a dead worker's lease, in case the socket stays open."""

    worker: bytes


class Cancel(Message):
    """Holder of a ref to control, and on to the submitter of its task."""

    object: bytes
    force: bool
    recursive: bool


class Interrupt(Request[bool]):
    """Caller to control, and on to the worker. Answers whether the call is running.

    An actor that says no promises never to run it.
    """

    worker: bytes
    call: bytes
    recursive: bool


class Reclaim(Request[bytes]):
    """Caller to control, and on to a worker on another host: start no more under this lease.

    The answer is the id of the call that is running, if one is.
    """

    worker: bytes
    lease: int


class KillLease(Message):
    """Caller to control: kill the worker if it still has this lease."""

    lease: int
    because: str
