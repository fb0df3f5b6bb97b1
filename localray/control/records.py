"""What control knows of each job, client, node, worker, lease and placement group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from localray.control.ledger import Ledger, Shares
from localray.core.resources import CPU, UNIT, Amounts
from localray.protocol.messages import JoinAsDriver, Message, Notice, Verdict
from localray.protocol.peer import Peer
from localray.protocol.specs import GroupSpec, Needs, NodeInfo
from localray.protocol.values import Failure

# Dead actors, dead workers and removed groups, of each. An actor and its worker take about 3 kB.
ENDED_KEPT = 2_000


class Job:
    def __init__(self, id: bytes, hello: JoinAsDriver, driver: Peer, node: Node) -> None:
        self.id = id
        self.spec = hello.job
        self.driver: Peer | None = driver
        self.driver_id = hello.id
        self.node = node
        self.wants_output = hello.wants_output
        self.generation = 0  # A worker of an earlier one takes no more tasks.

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
        self.is_missed = False  # It has ended where, on Ray, its objects would end with it.

    def send(self, message: Message) -> None:
        self.peer.send(message)


class ResourcePool:
    """Where leases are booked: a node's own resources, or a bundle reserved out of them."""

    def __init__(self, node: Node, ledger: Ledger) -> None:
        self.node = node
        self.ledger = ledger
        self.leases: dict[Lease, None] = {}
        self.recallable: dict[Lease, None] = {}  # Those for tasks, until they are recalled.
        self.last_turn = 0  # In the round that spreads work.
        self.on_empty: Callable[[], None] | None = None


class Node:
    def __init__(self, info: NodeInfo, peer: Peer, number: int) -> None:
        self.id = info.id
        self.number = number  # Of those that joined before it.
        self.info = info
        self.peer = peer
        self.resource_pool = ResourcePool(
            self, Ledger(info.resources, dict.fromkeys(info.gpus, UNIT))
        )
        self.bundles: dict[ResourcePool, Shares] = {}

    @property
    def alive(self) -> bool:
        return not self.info.death

    def describe(self) -> str:
        return f"{self.info.address} ({self.id.hex()})"


class Group:
    def __init__(self, spec: GroupSpec, job: Job, keeper: Demand | None, moment: float) -> None:
        self.spec = spec
        self.job = job
        self.keeper = keeper  # Its creator. If that outlives the job, so does the group.
        self.bundles: list[ResourcePool | None] = [None] * len(spec.bundles)
        self.state = "PENDING"
        self.scheduling_state = "QUEUED"
        self.attempts = 0
        self.asked_at = moment
        self.latency = 0.0
        self.explained = False
        self.waiters: list[Callable[[bool], object]] = []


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
        self.spent_lease: Lease | None = None  # Ended, but its GPUs are in use until the exit.
        self.lapsed: tuple[int, ...] = ()
        self.retiring = False  # It gets no further lease.
        self.kill_reason = ""  # Why we killed it, if we did.
        self.kill_error = "WorkerCrashedError"
        self.verdict: Verdict | None = None
        self.exited_cleanly = False
        self.pending_exit: Failure | None = None  # It has exited, but its last words are under way.

    def open_peers(self) -> list[Peer]:
        peers = (self.orders, self.client.peer if self.client else None)
        return [peer for peer in peers if peer and not peer.closed]

    def order(self, message: Message) -> None:
        assert self.orders, "only a worker that has joined is given work"
        self.orders.send(message)


class Demand(ABC):
    """Someone's wish for workers: a caller's queue of tasks, or an actor."""

    is_actor = False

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
        """It can never be served."""

    @abstractmethod
    def on_forfeited(self, failure: Failure) -> None:
        """One of its leases was lost before it had a worker."""

    def on_evicted(self, because: str) -> None:
        """For an actor: its place is gone for good."""
        raise NotImplementedError

    def is_living(self) -> bool:
        """Whether it is an actor that is not dead."""
        return False


class Lease:
    """Resources at a resource pool, and soon a worker to use them."""

    def __init__(
        self, demand: Demand, resource_pool: ResourcePool, gpus: Shares, moment: float
    ) -> None:
        self.id = 0  # Given with the worker, so that each worker sees its leases' ids rise.
        self.demand = demand
        self.resource_pool = resource_pool
        self.gpus = gpus
        self.granted_at = moment
        self.worker: Worker | None = None
        self.blocked = False
        self.recalled_at: float | None = None

    @property
    def held(self) -> Amounts:
        """A worker that waits for objects lends its CPUs."""
        amounts = self.demand.needs.resources
        return tuple(item for item in amounts if item[0] != CPU) if self.blocked else amounts
