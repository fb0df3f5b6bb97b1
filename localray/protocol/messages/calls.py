"""Calls, straight between a caller and a worker."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.specs import CallOptions
from localray.protocol.values import Payload, Value

UNLIMITED = 2**62  # As a number of items.
STRETCH = 10_000  # Items that a stream with no backpressure yields before it asks for room.


class JoinAsCaller(Message):
    """Caller to worker, first."""

    id: bytes


class Define(Message):
    """Caller to worker, before the first call of a function on this connection."""

    id: int
    name: str
    module: str
    function: Payload


class ForgetFunctions(Message):
    """Caller to worker, when it has defined too many. It will define again those it needs."""


class Call(Message):
    """Caller to actor, or inside a Run."""

    id: bytes
    target: int | str  # A function's id, or a method's name.
    args: Payload
    options: CallOptions | None = None
    inputs: tuple[Payload, ...] = ()  # The values of the refs among the arguments.
    attempt: int = 0  # Only an actor is told, since only it can be running two attempts.


class Run(Message):
    """Caller to worker: tasks for a lease, to run in order."""

    lease: int
    calls: list[Call]
    lag: float = 0  # How many seconds late the caller's reactor runs.
    more: bool = False  # Whether the caller has further tasks waiting.
    expires: float = 0  # If set, no call here may start later than this.
    last: bool = False  # End the lease after these, so that the next task is placed afresh.


class Done(Message):
    """Worker to caller, once control holds whatever the values contain."""

    id: bytes
    values: list[Value]  # One failure stands for all. Empty if it never ran, as an input is lost.
    seconds: float
    retry: bool = False  # The exception is one that `retry_exceptions` names.
    blocked: bool = False  # It waited for other calls, so none should be sent behind its like.
    exit_reason: str = ""  # Why the worker exits after this call, if it does.
    started: float = 0  # Seconds since the epoch, by the worker's clock.
    thread: int = 0  # Which thread of a concurrent actor ran it.


class SendAgain(Message):
    """Actor to caller, in place of Done: an input of this call is lost, and calls keep their order.

    So the actor drops it, and this connection's later calls of its group, until `Resume` comes.
    """

    id: bytes
    group: str


class Resume(Message):
    """Caller to actor, once it has taken back the calls that a `SendAgain` refused."""

    group: str


class ForgetCancels(Message):
    """Caller to control, and on to an actor: these cancelled calls have been answered.

    It takes the way that `Interrupt` took, so that it cannot overtake one.
    """

    worker: bytes
    calls: list[bytes]


class Progress(Message):
    """Worker to caller, about a call that is running."""

    id: bytes


class Yielded(Progress):
    """Once control holds whatever the value contains, in an escrow under the item's own id."""

    index: int  # From 1.
    value: Value


class TimeLeft(Progress):
    """For a task with a timeout, as its clock starts. Infinite as the clock pauses."""

    seconds: float


class AskRoom(Request[int]):
    """Worker to control, and on to the caller: how many items may this generator yield in all?

    The answer waits until that is more than it has yielded. It is 0 if the generator should stop,
    as when the caller has died. So one that claims to have yielded UNLIMITED hears only of that.
    """

    caller: bytes
    call: bytes
    yielded: int


class SettleItems(Message):
    """Caller to control, when a generator's worker has died: end the escrows of its items."""

    call: bytes
    worker: bytes


class LeaseEnded(Message):
    """Worker to caller and to control. Whatever it has not answered, it never started."""

    lease: int
    retiring: bool = False
    lingering: bool = False  # It cannot exit yet: tasks that it submitted are unfinished.
    lapsed: bool = False  # Its caller never came, and so has not been told.
