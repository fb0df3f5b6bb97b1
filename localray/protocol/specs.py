"""Descriptions of jobs, nodes, workers and actors, as messages carry them.

Paths are bytes, since the wire cannot carry every `str` that names a file.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from localray.core.config import Config
from localray.core.labels import Rules
from localray.core.resources import Amounts
from localray.protocol import addresses
from localray.protocol.project import Project
from localray.protocol.values import Failure, Payload, Record


class Placement(Struct, frozen=True, array_like=True, gc=False):
    """Where a task or an actor may run. The default is anywhere."""

    group: bytes = b""
    bundle: int = -1  # Any.
    captures: bool = False  # What it submits goes into the group too.
    node: bytes = b""
    insistence: Literal["hard", "soft", "wish"] = "wish"  # "soft" waits while the node could do.
    spread: bool = False
    labels: Rules = ()
    preferred_labels: Rules = ()
    fallbacks: tuple[Rules, ...] = ()  # Each stands in for `labels` if no earlier one finds room.
    fails_if_full: bool = False
    fails_if_held: bool = False  # It is refused if actors or groups hold more than its CPUs.
    # Whether it runs even if actors and groups hold the CPUs. See `control/overdrafts.py`.
    overdraws: Literal["never", "always", "on_restart"] = "never"


ANYWHERE = Placement()


class Needs(Struct, frozen=True, array_like=True, gc=False):
    """What a task or an actor asks of its worker. Equal needs can share workers."""

    resources: Amounts
    env: str
    placement: Placement = ANYWHERE

    def overdrawing(self) -> "Needs":
        return replace(self, placement=replace(self.placement, overdraws="always"))


class GroupSpec(Record):
    id: bytes
    bundles: list[Amounts]
    labels: list[Rules]  # For each bundle.
    strategy: str
    name: str
    detached: bool
    preferred_node: bytes = b""
    domain: str = ""  # A label. All bundles go to nodes that have the same value of it.
    ends_with_creator: bool = False  # With the process that made it, even if its job goes on.


class Endpoint(Record):
    """Where a process listens: at `path` for its own host, and at its node's port for others."""

    node: bytes  # Empty for control.
    host: str
    ip: str
    port: int
    path: bytes


# A link may be down for the whole patience, and TCP's retransmission then take as long again.
LONGEST_SILENCE = 3  # Times `Access.patience`. After that, a peer is taken to be out of reach.


class Identity(Record):
    """A certificate for TLS and its private key, both as PEM."""

    certificate: bytes
    key: bytes

    def __repr__(self) -> str:
        return "Identity(...)"  # Without the key.


class Credentials(Record):
    """What a TCP connection is opened with."""

    token: bytes
    identity: Identity | None  # None if TLS is off.

    def __repr__(self) -> str:
        return "Credentials(...)"


class Access(Record):
    """What a process needs to reach the rest of its cluster. It never leaves the host."""

    address: str  # Of the cluster, as users write it.
    host: str
    ip: str  # This host's.
    control: Endpoint
    token: bytes = b""  # Empty for a cluster that listens on no network.
    patience: float = 0  # Seconds that a link may be down.
    is_relayed: bool = False  # Every connection goes to control's port.
    identity: Identity | None = None  # None if TLS is off, or there is no token.

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.token, self.identity)

    def __repr__(self) -> str:
        return f"Access({self.address})"  # Without the token.


class JobSpec(Record):
    namespace: str
    env: str
    directory: bytes
    import_path: list[bytes]
    pid: int
    entrypoint: str
    host: str = ""
    ip: str = addresses.LOCAL_IP
    actor_lifetime: str = "non_detached"  # Of those that ask for none.
    logging: str = ""  # Its LoggingConfig, as JSON.
    coverage: str = ""  # The settings of the coverage.py that measures its driver, as JSON.
    project: Project | None = None
    submission: str = ""  # The mark of the submitted job that has started its driver, if any.
    secrets: dict[str, str] | None = None  # Variables for its workers, which no tool shows.


JOBS = b"jobs"  # The namespace of the key-value store that holds each job's spec, by its id.
JOB_SERVER = "_localray_jobs"  # The namespace of the driver that runs the submitted jobs.


class NodeSpec(Record):
    """What to start a node with."""

    id: bytes
    resources: Amounts
    gpus: list[str]
    labels: dict[str, str]
    store_capacity: int
    spill_root: bytes
    ip: str = addresses.LOCAL_IP
    log_directory: bytes = b""
    keep_logs: bool = (
        False  # Otherwise they go with the cluster, and workers' output is not logged.
    )


class NodeInfo(Record):
    id: bytes
    ip: str
    port: int
    hostname: str
    pid: int  # Of the daemon, which leads the node's session and process group.
    directory: bytes  # Holds its sockets.
    resources: Amounts
    gpus: list[str]
    gpus_are_named: bool  # By CUDA_VISIBLE_DEVICES.
    labels: dict[str, str]
    host: str = ""
    death: str = ""  # Why it is dead, if it is.

    @property
    def address(self) -> str:
        return addresses.address(self.ip, self.port)

    def endpoint(self, path: bytes) -> Endpoint:
        return Endpoint(self.id, self.host, self.ip, self.port, path)


class Preload(Record):
    """What a warm template imports. Each list of a family begins with the one before it."""

    family: int
    modules: list[str]
    import_path: list[bytes]


class WorkerSpec(Record):
    """All that a new worker knows."""

    id: bytes
    job_id: bytes
    directory: bytes
    node: NodeInfo
    job_host: str
    socket: bytes
    config: Config
    env: str
    threads: int
    gpus: tuple[str, ...]
    preload: Preload | None


class CallOptions(Record):
    """How a worker runs a call. Sent only when it differs from the default."""

    name: str = ""
    num_returns: int = 1
    max_calls: int = 0
    retry_exceptions: bytes = b""  # A pickled tuple of exception classes.
    group: str = ""
    yields: Literal["", "streaming", "dynamic", "counted"] = ""  # How, if it is a generator.
    backpressure: int = 0  # The most items that may be unread, or 0 for no limit.
    timeout: float = 0
    retry_timeouts: bool = False  # Whether `retry_exceptions` covers TaskTimeoutError.
    writable_args: bool = False
    lends_when_paused: bool = False  # Its CPUs, while it waits for its reader.


class ActorSpec(Record):
    id: bytes
    class_name: str
    module: str
    cls: Payload
    args: Payload
    inputs: list[bytes]  # The ids of the refs among the constructor's arguments.
    interface: bytes  # Enough to make a handle from.
    needs: Needs
    depth: int
    name: str
    namespace: str
    detached: bool
    max_restarts: int
    is_async: bool
    concurrency: dict[str, int]  # By group. The default group is "".
    writable_args: bool = False
    event_loop: str = "asyncio"  # The module whose `new_event_loop` an async actor runs on.


class TaskLabel(Record):
    """What the history says of all calls that share a template."""

    name: str
    function: str
    needs: Needs | None = None  # A task's.
    actor: bytes = b""


class TaskRecord(Record):
    """One attempt of one call. Times are seconds since the epoch."""

    id: bytes
    label: TaskLabel
    state: str
    attempt: int
    parent: bytes
    submitted: float
    worker: bytes = b""
    ended: float = 0  # When its caller heard of its end.
    # These three are the worker's own account, so an attempt with no reply lacks them.
    started: float = 0
    seconds: float = 0
    thread: int = 0
    failure: Failure | None = None
    exit_reason: str = ""  # Of its worker, if that exited right after.
