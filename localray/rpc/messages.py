"""Every message of the protocol. Each says who sends it, and when.

A "client" is a driver or a worker, as the submitter of calls and the holder of refs.
"""

from typing import Any, Generic, TypeVar

from msgspec import Struct

from localray.core.config import Config
from localray.core.resources import Amounts
from localray.rpc.specs import (
    ActorSpec,
    CallOptions,
    GroupSpec,
    JobSpec,
    Needs,
    NodeInfo,
    NodeSpec,
    WorkerSpec,
)
from localray.rpc.values import Failure, Payload, Record, Value

R = TypeVar("R")


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Request(Message, Generic[R], kw_only=True):
    """A message that is answered once, with an `R`."""

    token: int = 0


class Response(Message):
    token: int
    body: Any


# Calls, straight between a caller and a worker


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


class Run(Message):
    """Caller to worker: tasks for a lease, to run in order."""

    lease: int
    calls: list[Call]
    more: bool = False  # Whether the caller has further tasks waiting.
    expires: float = 0  # If set, no call here may start later than this.
    last: bool = False  # End the lease after these, so that the next task is placed afresh.


class Done(Message):
    """Worker to caller, once control holds whatever the values contain."""

    id: bytes
    values: list[Value]  # One failure stands for all results.
    seconds: float
    retry: bool = False  # The exception is one that `retry_exceptions` names.
    blocked: bool = False  # It waited for other calls, so none should be sent behind its like.
    exit_reason: str = ""  # Why the worker exits after this call, if it does.


class LeaseEnded(Message):
    """Worker to caller and to control. Whatever it has not answered, it never started."""

    lease: int
    retiring: bool = False
    lingering: bool = False  # It cannot exit yet: tasks that it submitted are unfinished.


# Joining


class Launch(Message):
    """Launcher to the process that it has just started."""

    config: Config
    node: NodeSpec
    port: int  # Control's, as is the directory.
    directory: bytes
    detached: bool = False  # The cluster outlives its launcher.


class Welcome(Record):
    job_id: bytes
    node: NodeInfo
    config: Config
    living: list[bytes]


class JoinAsDriver(Request[Welcome]):
    """Driver to control, first. Answered once a node is there."""

    id: bytes
    job: JobSpec
    wants_output: bool


class JoinAsWorker(Message):
    """Worker to control, first on each of its two connections."""

    id: bytes
    for_orders: bool  # The main thread reads orders, and the worker's client the other.


class JoinAsNode(Message):
    """Daemon to control, first."""

    info: NodeInfo


# Leases


class WantLeases(Message):
    """Caller to control: this many more for one of its queues."""

    lane: int
    count: int
    needs: Needs
    depth: int
    name: str  # Of a waiting task, to explain a long wait.
    retriable: bool
    patience: float = 0  # Seconds that the caller may need to answer a grant.


class Withdraw(Message):
    """Caller to control, when the queue is empty."""

    lane: int


class Granted(Message):
    """Control to caller."""

    lane: int
    lease: int
    worker: bytes
    socket: bytes
    node: bytes


class Forfeited(Message):
    """Control to caller: a lease was lost before it had a worker, at the cost of one attempt."""

    lane: int
    failure: Failure


class Refused(Message):
    """Control to caller: the queue's tasks can never run."""

    lane: int
    failure: Failure


class Leased(Message):
    """Control to worker, before the caller hears of the lease."""

    lease: int
    needs: Needs
    depth: int
    patience: float = 0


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
    """Caller to control, and on to the worker. Answers whether the call is running."""

    worker: bytes
    call: bytes
    recursive: bool


class KillLease(Message):
    """Caller to control, for a forced cancel: kill the worker if it still has this lease."""

    lease: int


# Actors


class NamedActor(Record):
    id: bytes
    interface: bytes


class CreateActor(Request[NamedActor | None]):
    """Client to control. If the name is taken, the answer is the actor that has it."""

    spec: ActorSpec


class FindActor(Request[NamedActor | None]):
    """Client to control."""

    name: str
    namespace: str


class ListActorNames(Request[list[tuple[str, str]]]):
    """Client to control. The answer pairs namespaces with names."""


class KillActor(Request[None]):
    """Client to control. Answered once the process is gone."""

    actor: bytes
    no_restart: bool


class WatchActor(Message):
    """Caller to control, before its first call, and again when it has no handle left."""

    actor: bytes
    wanted: bool = True


class ActorUp(Message):
    """Control to the watchers, each time a constructor has returned."""

    actor: bytes
    worker: bytes
    socket: bytes


class ActorDown(Message):
    """Control to the watchers."""

    actor: bytes
    failure: Failure
    restarting: bool


class BecomeActor(Message):
    """Control to a new worker."""

    lease: int
    spec: ActorSpec
    inputs: tuple[Value, ...]
    restarts: int


class Constructed(Message):
    """Actor to control, when its constructor has returned or raised."""

    failure: Failure | None


class ActorExiting(Message):
    """Actor to control: the coming exit is meant, so do not restart."""


# The object directory


class Publish(Message):
    """Client to control, when a ref is first pickled. The client becomes a holder."""

    id: bytes
    value: Value | None  # None while its task is unfinished.


class Resolve(Message):
    """Submitter to control, and control to each client that fetches the object."""

    id: bytes
    value: Value


class Fetch(Request[None]):
    """Client to control. Those that are ready are resolved before the answer."""

    ids: list[bytes]


class AddBlob(Message):
    """Client to control, before it allocates. The client becomes a holder."""

    id: bytes
    size: int


class Origin(Message):
    """Client to control: what it knows of how a blob came to be."""

    blob: bytes
    object: bytes
    site: str
    can_rebuild: bool


class Whereabouts(Record):
    nodes: list[bytes]
    replacement: Value | None = None  # If no copy is left: the rebuilt value, or the loss.


class Recover(Request[Whereabouts]):
    """Client to control. For a lost blob, the answer waits for its task to run again."""

    blob: bytes


class FindCopies(Request[list[list[bytes]]]):
    """Client to control: the nodes that have each blob now."""

    blobs: list[bytes]


class Rebuild(Message):
    """Control to the client that can. It answers with a Resolve for the blob's id."""

    blob: bytes


class ForgetLineage(Message):
    """Control to the client that could have rebuilt a blob, when the blob is freed."""

    blob: bytes


class LoseBlob(Request[None]):
    """Client to control, as a fault: delete every copy."""

    blob: bytes


class Hold(Message):
    """Client to control, when it has unpickled a ref."""

    id: bytes
    for_job: bool = False  # It was pickled behind our back, so nobody will say when it is done.


class Release(Message):
    """Client to control, when its last ref is gone."""

    id: bytes


class Escrow(Request[None]):
    """Worker to control, before it replies: keep these alive for the caller."""

    caller: bytes
    call: bytes
    ids: list[bytes]


class Settle(Message):
    """Caller to control, once it holds the escrowed ids itself or the attempt has failed."""

    call: bytes
    worker: bytes


class Sync(Request[None]):
    """The answer proves that all earlier messages on this connection were handled."""


# The store, between a client and its node's daemon


class Place(Record, tag=2):
    """Where a blob is: at an offset of the arena, or in a file."""

    offset: int = 0
    path: bytes = b""
    cold: bool = False  # The arena has no pages there yet, and may be refused them.


class JoinStore(Message):
    """First, so that a full store can say who uses it."""

    name: str


class Allocate(Request[Place | Failure]):
    """The blob is pinned for its writer."""

    id: bytes
    size: int
    arena_failed: bool = False  # A second try, after shared memory ran out.


class Seal(Message):
    """The blob is fully written. One that is unpinned before this is discarded."""

    id: bytes


class Pin(Request[Place | Failure | None]):
    """The blob stays put until Unpin or the client's end. The answer is None if no node has it."""

    id: bytes
    size: int
    may_pull: bool = True  # From another node.


class Unpin(Message):
    id: bytes


class DescribeStore(Request[str]):
    """For the message of a write that found the disk full."""


class Locate(Request[list[NodeInfo]]):
    """Daemon to control: the living nodes that have a blob."""

    id: bytes


class AddCopy(Message):
    """Daemon to control, when it has pulled a blob."""

    id: bytes


class Free(Message):
    """Control to daemon, when a blob has no holder left."""

    id: bytes


# Processes and their output


class StartWorker(Message):
    """Control to daemon, and on to the template."""

    spec: WorkerSpec


class KillWorker(Message):
    """Control to daemon, and on to the template."""

    worker: bytes


class WorkerStarted(Message):
    """Template to daemon, and on to control."""

    worker: bytes
    pid: int


class WorkerExited(Message):
    """Template to daemon once it has reaped the process, and on to control."""

    worker: bytes
    how: str
    clean: bool = False
    last_words: str = ""


class Output(Message):
    """Daemon to control, and on to the job's driver."""

    job: bytes
    source: str
    is_stderr: bool
    lines: list[str]
    unfinished: str = ""  # A line that is being redrawn, such as a progress bar.


class FlushOutput(Request[None]):
    """Driver to control, and on to each daemon. Answered after all output written so far."""

    job: bytes


class Notice(Message):
    """Control to driver: something that the user should know."""

    text: str


# Placement groups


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


class AwaitGroup(Request[bool]):
    """Client to control. Answered once every bundle is reserved, or with False if never."""

    group: bytes


class RemoveGroup(Request[None]):
    group: bytes


class FindGroup(Request[GroupSpec | None]):
    name: str


class ListGroups(Request[list[GroupStatus]]):
    group: bytes = b""  # Only this one.


# Nodes


class Heartbeat(Message):
    """Daemon to control."""


class Leaving(Message):
    """Daemon to control: its coming end is meant."""


class StopNode(Message):
    """Anyone to a daemon. The connection closes when the node has ended."""

    graceful: bool


class MemoryPressure(Message):
    """Daemon to control, for as long as its machine or container is nearly full."""

    used: int
    limit: int


class Membership(Message):
    """Control to clients and daemons, when they join and when the living nodes change."""

    nodes: list[bytes]


class NodeStatus(Record):
    info: NodeInfo
    available: Amounts
    is_head: bool


# Requests to control that need no joining, so that tools can make them too


class ListNodes(Request[list[NodeStatus]]):
    pass


class AwaitNode(Request[NodeInfo]):
    """Answered once the node has joined, or if `dead`, once it is known to be dead."""

    node: bytes
    dead: bool = False


class StopNodes(Request[None]):
    """End these nodes in good order. Those that are dead or unknown are passed over."""

    nodes: list[bytes]
    reason: str


class StopCluster(Message):
    """The connection closes when control has cleaned up."""


class KeyValueGet(Request[bytes | None]):
    namespace: bytes
    key: bytes


class KeyValuePut(Request[bool]):
    """The answer says whether the key existed."""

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


class ListTasks(Request[list[bytes]]):
    """To control, which asks each client in turn. Each item is an encoded list of TaskRecords."""


class TaskHistory(Message):
    """Client to control, now and then: an encoded list of the TaskRecords of ended attempts."""

    records: bytes
    count: int
