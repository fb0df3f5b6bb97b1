"""What control knows of each job, client, node, worker, lease and placement group."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from localray.control.ledger import Ledger, Shares
from localray.core import accelerators
from localray.core.masking import Masker
from localray.core.resources import CPU, UNIT, Amounts
from localray.protocol.messages import JoinAsDriver, Message, Notice, Verdict
from localray.protocol.peer import Peer
from localray.protocol.receipts import Receipt
from localray.protocol.specs import GroupSpec, Needs, NodeInfo
from localray.protocol.values import Failure

ENDED_KEPT = 2_000  # Control remembers this many dead actors, dead workers and removed groups.


class Job:
    def __init__(
        self,
        id: bytes,
        number: int,
        hello: JoinAsDriver,
        driver: Peer,
        node: Node,
        on_left: Callable[[Job], None],
    ) -> None:
        self.id = id
        self.number = number
        self.spec = hello.job
        self.driver: Peer | None = driver
        self.driver_id = hello.id
        self.node = node
        self.wants_output = hello.wants_output
        self.masker = Masker(hello.job.secrets.values()) if hello.job.secrets else None
        self.started, self.ended = time.time(), 0.0  # Only tools read these.
        self.was_stopped = False
        self.unfinished_jobs = 0  # Only the job server has any.
        self.generation = 0  # A worker of an earlier generation takes no more tasks.
        self.workers: dict[Worker, None] = {}
        self.actors = 0  # How many are not dead.
        self.nodes: set[bytes] = set()  # Those that have started a worker for it.
        self.on_left = on_left  # Call it when the driver, a worker or an actor has gone.

    def mask(self, text: str) -> str:
        return self.masker.data(text) if self.masker else text

    def mask_env(self, env: str) -> str:
        """A program may have copied a secret into the variables of a runtime environment."""
        return self.masker.json(env).decode() if self.masker and env else env

    def notify(self, text: str) -> None:
        if self.driver:
            self.driver.send(Notice(text))


class ClientRecord:
    """A driver or a worker, as the submitter of calls and the holder of refs."""

    def __init__(self, id: bytes, job: Job, node: Node, peer: Peer) -> None:
        self.id = id
        self.job = job
        self.node = node
        self.peer = peer
        self.gone = False
        # The client has ended in a way that, on Ray, would have lost the objects that it created.
        self.has_lost_objects_on_ray = False

    def send(self, message: Message) -> None:
        self.peer.send(message)


class ResourcePool:
    """Where leases are booked: a node's own resources, or a bundle reserved out of them."""

    def __init__(self, node: Node, ledger: Ledger, group: bytes = b"") -> None:
        self.node = node
        self.group = group
        self.ledger = ledger
        self.leases: dict[Lease, None] = {}
        self.recallable: dict[Lease, None] = {}  # The leases for tasks that are not yet recalled.
        self.recalled: dict[Lease, float] = {}  # The others, and when each was recalled.
        self.blocked: dict[Lease, None] = {}  # The leases for tasks that wait for objects.
        self.last_turn = 0  # SPREAD gives work to the pool whose last turn is the oldest.
        self.on_empty: Callable[[], None] | None = None
        self.is_vacated = False  # A bundle that its group has left, because the node drains.

    @property
    def is_bundle(self) -> bool:
        return self is not self.node.resource_pool


class Drain:
    def __init__(self, reason: str, deadline: float, late_at: float) -> None:
        self.reason = reason
        self.deadline = deadline
        self.late_at = late_at
        self.remaining = ""  # What the node still has, in words.
        self.is_auditing = self.is_audited = False  # See the message `AuditNow`.


class Node:
    def __init__(self, info: NodeInfo, peer: Peer, number: int) -> None:
        self.id = info.id
        self.number = number  # How many nodes joined before this one.
        self.info = info
        self.peer = peer
        self.devices = [*info.gpus, *accelerators.devices_in(info.resources)]
        self.resource_pool = ResourcePool(
            self, Ledger(info.resources, dict.fromkeys(self.devices, UNIT))
        )
        self.bundles: dict[ResourcePool, Shares] = {}
        self.is_short_of_memory = False  # While this is set, it is given no new work.
        self.drain: Drain | None = None  # It outlasts the node.

    @property
    def alive(self) -> bool:
        return not self.info.death

    @property
    def takes_work(self) -> bool:
        """A node that drains takes none, except in the bundles that it still has."""
        return not (self.info.death or self.drain)

    def describe(self) -> str:
        return f"{self.info.address} ({self.id.hex()})"


class Group:
    def __init__(self, spec: GroupSpec, job: Job, moment: float) -> None:
        self.spec = spec
        self.job = job
        # The group is removed when the last of these has ended. A detached group has none.
        self.keepers: set[Job | Worker] = set()
        self.bundles: list[ResourcePool | None] = [None] * len(spec.bundles)
        self.vacated: list[ResourcePool] = []  # Former bundles, in which work may be finishing.
        self.state = "PENDING"
        self.scheduling_state = "QUEUED"
        self.attempts = 0
        self.asked_at = moment
        self.latency = 0.0
        self.explained = False
        self.tried_in_round = 0


class Worker:
    def __init__(self, id: bytes, node: Node, job: Job, socket: bytes) -> None:
        self.id = id
        self.node = node
        self.job = job
        self.endpoint = node.info.endpoint(socket)
        self.pid = 0
        self.client: ClientRecord | None = None
        self.orders: Peer | None = None
        self.lease: Lease | None = None
        # This lease has ended, but stays booked because its GPUs are in use until the worker exits.
        self.spent_lease: Lease | None = None
        # The latest leases that ended before their callers came. No task of theirs has started.
        self.unused_lease_ids: tuple[int, ...] = ()
        self.retiring = False  # The worker gets no further lease.
        self.kill_reason = ""  # Why control killed the worker, if it did.
        self.kill_error = "WorkerCrashedError"
        self.verdict: Verdict | None = None
        self.exited_cleanly = False
        self.receipt: Receipt | None = None
        # The worker has exited, but messages that it sent over TCP may still be on their way.
        self.pending_exit: Failure | None = None

    def open_peers(self) -> list[Peer]:
        peers = (self.orders, self.client.peer if self.client else None)
        return [peer for peer in peers if peer and not peer.closed]

    def order(self, message: Message) -> None:
        assert self.orders, "only a worker that has joined is given work"
        self.orders.send(message)


class Demand(ABC):
    """A request for workers, which comes from a caller's task queue or from an actor."""

    is_actor = False
    is_detached = False

    def __init__(self, asker: ClientRecord, needs: Needs, depth: int, name: str) -> None:
        self.job = asker.job
        self.asker = asker
        self.retriable = False
        self.needs = needs
        self.depth = depth  # How many tasks lie between it and the driver.
        self.name = name
        self.wanted = 0
        self.leases: dict[Lease, None] = {}

    @abstractmethod
    def on_worker_found(self, lease: Lease, worker: Worker) -> None: ...

    @abstractmethod
    def on_lost(self, worker: Worker, failure: Failure) -> None:
        """The worker of one of its leases has died, or is being killed."""

    @abstractmethod
    def on_refused(self, failure: Failure) -> None:
        """The demand can never be served."""

    @abstractmethod
    def on_forfeited(self, failure: Failure) -> None:
        """One of its leases was lost before it had a worker."""

    def on_evicted(self, because: str) -> None:
        """The bundle that held this actor has been removed."""
        raise NotImplementedError

    def on_shrunk(self) -> None:  # noqa: B027
        """It has stopped waiting, or has one lease fewer."""


class Lease:
    """Resources that are booked for a demand, and the worker that uses them once one is found."""

    def __init__(
        self, demand: Demand, resource_pool: ResourcePool, gpus: Shares, moment: float
    ) -> None:
        self.id = 0  # It is set when a worker is found, so that each worker sees rising ids.
        self.demand = demand
        self.resource_pool = resource_pool
        self.gpus = gpus
        self.granted_at = moment
        self.worker: Worker | None = None
        self.blocked = False
        self.blocked_changed_at = moment
        self.recalled_at: float | None = None

    @property
    def held(self) -> Amounts:
        """A worker that waits for objects lends its CPUs."""
        amounts = self.demand.needs.resources
        return tuple(item for item in amounts if item[0] != CPU) if self.blocked else amounts
