"""What control knows of each job, client, node, worker and lease."""

from __future__ import annotations

from abc import ABC, abstractmethod

from localray.cluster.control.ledger import Ledger
from localray.core.resources import CPU, Amounts
from localray.rpc.connection import Peer
from localray.rpc.messages import Message, Notice
from localray.rpc.specs import JobSpec, Needs, NodeInfo
from localray.rpc.values import Failure


class Job:
    def __init__(self, id: bytes, spec: JobSpec, driver: Peer, wants_output: bool) -> None:
        self.id = id
        self.spec = spec
        self.driver: Peer | None = driver
        self.wants_output = wants_output
        self.generation = 0  # A worker of an earlier one takes no more tasks.

    def notify(self, text: str) -> None:
        if self.driver:
            self.driver.send(Notice(text))


class Client:
    """A driver or a worker, as the submitter of calls and the holder of refs."""

    def __init__(self, id: bytes, job: Job, peer: Peer) -> None:
        self.id = id
        self.job = job
        self.peer = peer
        self.gone = False

    def send(self, message: Message) -> None:
        self.peer.send(message)


class Node:
    def __init__(self, info: NodeInfo, peer: Peer) -> None:
        self.id = info.id
        self.info = info
        self.peer = peer
        self.ledger = Ledger(info.resources)
        self.leases: dict[Lease, None] = {}
        self.recallable: dict[Lease, None] = {}  # Those for tasks, until they are recalled.

    @property
    def alive(self) -> bool:
        return not self.info.death


class Worker:
    def __init__(self, id: bytes, node: Node, job: Job, socket: bytes) -> None:
        self.id = id
        self.node = node
        self.job = job
        self.socket = socket
        self.pid = 0
        self.client: Client | None = None
        self.orders: Peer | None = None
        self.lease: Lease | None = None
        self.retiring = False  # It gets no further lease.
        self.fate = ""  # Why we killed it, if we did.

    def order(self, message: Message) -> None:
        assert self.orders, "only a worker that has joined is given work"
        self.orders.send(message)


class Demand(ABC):
    """Someone's wish for workers: a caller's queue of tasks, or an actor."""

    is_actor = False

    def __init__(self, job: Job, needs: Needs, depth: int, name: str) -> None:
        self.job = job
        self.needs = needs
        self.depth = depth  # How many tasks lie between it and the driver.
        self.name = name
        self.wanted = 0
        self.leases: dict[Lease, None] = {}

    @abstractmethod
    def on_staffed(self, lease: Lease, worker: Worker) -> None: ...

    @abstractmethod
    def on_lost(self, worker: Worker, failure: Failure) -> None:
        """The worker of one of its leases has died."""

    @abstractmethod
    def on_refused(self, failure: Failure) -> None:
        """It can never be served."""


class Lease:
    """Resources on a node, and soon a worker to use them."""

    def __init__(self, demand: Demand, node: Node) -> None:
        self.id = 0  # Given with the worker, so that each worker sees its leases' ids rise.
        self.demand = demand
        self.node = node
        self.worker: Worker | None = None
        self.blocked = False
        self.recalled_at: float | None = None

    @property
    def held(self) -> Amounts:
        """A worker that waits for objects lends its CPUs."""
        amounts = self.demand.needs.resources
        return tuple(item for item in amounts if item[0] != CPU) if self.blocked else amounts
