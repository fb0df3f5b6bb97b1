"""Joining a cluster, and its processes, their health and their output."""

from collections.abc import Iterable

from msgspec import field

from localray.core.config import Config
from localray.core.resources import Amounts
from localray.protocol.messages.base import Message, Request
from localray.protocol.messages.drains import DrainStatus
from localray.protocol.receipts import Receipt
from localray.protocol.specs import Access, Endpoint, JobSpec, NodeInfo, NodeSpec, WorkerSpec
from localray.protocol.values import Record


class Launch(Message):
    """Launcher to the process that it has just started."""

    config: Config
    node: NodeSpec
    access: Access
    directory: bytes = b""  # The one whose lock it was given, if any.
    detached: bool = False  # It outlives its launcher.
    control_listeners: tuple[int, ...] = ()  # The descriptors of its TCP sockets.
    node_listeners: tuple[int, ...] = ()
    node_port: int = 0
    job_listeners: tuple[int, ...] = ()  # Those of the REST API, which control keeps for later.


class ClusterFacts(Record):
    address: str
    control: Endpoint
    config: Config


class Introduce(Request[ClusterFacts]):
    """To control, from whoever is about to add a node."""


class Welcome(Record):
    job_id: bytes
    node: NodeInfo  # On another host, if the driver's has none.
    config: Config
    living: list[bytes]
    head_host: str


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


class StartWorker(Message):
    """Control to daemon, and on to the template."""

    spec: WorkerSpec


class StartTemplate(Message):
    """Daemon to a template: fork a warmer one, for workers like this."""

    spec: WorkerSpec


class TemplateImporting(Message):
    """Warm template to daemon, for each module that it begins to import."""

    module: str


class TemplateReady(Message):
    """Warm template to daemon, once it has imported all of its modules."""


class TemplateUnsafe(Message):
    """Warm template to daemon before it exits, because an import left it unsafe to fork."""

    safe_count: int  # How many of its modules came before that import.


class StartDelayed(Message):
    """Daemon to control, repeatedly, while these workers of one job wait for a warm template."""

    workers: list[bytes]
    notice: str  # If it is not empty, it tells the driver why they have stopped waiting.


class Imported(Message):
    """Worker to control: fork-safe modules that it has imported since it last said so."""

    modules: list[str]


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
    receipt: Receipt | None = None


class Output(Message):
    """Daemon to control, and on to the job's driver."""

    job: bytes
    source: str
    is_stderr: bool
    lines: list[str]
    unfinished: str = ""  # A line that is being redrawn, such as a progress bar.
    # Which call wrote how many of the lines, in their order.
    calls: list[tuple[bytes, int]] = field(default_factory=list)


class FlushOutput(Request[None]):
    """Driver to control, and on to each daemon. Answered after all output written so far."""

    job: bytes  # Only the nodes that it has used are asked. If it is empty, all are.


class AwaitShown(Request[None]):
    """Daemon to control, and on to the job's driver. Answered once the output before it is out."""

    job: bytes


class Notice(Message):
    """Control to driver, or daemon to control for all drivers: what the user should know."""

    text: str


class Unportable(Request[None]):
    """Worker to control, and control to driver: the job has done what would fail on Ray."""

    text: str


class Heartbeat(Request[bool]):
    """Daemon to control, on any connection. The answer says whether the node counts as alive."""

    node: bytes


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
    """Control to clients and daemons, when they join: the living nodes."""

    nodes: list[bytes]


class NodeNews(Message):
    """Control to clients and daemons, when a node has joined or died."""

    node: bytes
    is_alive: bool

    def applied_to(self, living: Iterable[bytes]) -> list[bytes]:
        return [id for id in living if id != self.node] + [self.node] * self.is_alive


class NodeStatus(Record):
    info: NodeInfo
    available: Amounts
    is_head: bool
    drain: DrainStatus | None = None
