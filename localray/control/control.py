"""Control's state machines, and the events that concern several of them. No I/O, no clock."""

from collections.abc import Callable

import msgspec

from localray.control import delays
from localray.control.actors import Actors
from localray.control.blobs import Blobs
from localray.control.groups import Groups
from localray.control.history import History
from localray.control.nodes import Nodes
from localray.control.packages import Packages
from localray.control.placement import Placer
from localray.control.polls import Polls
from localray.control.records import ClientRecord, Job, Node, Worker
from localray.control.references import ReferenceTable
from localray.control.scheduler import Scheduler
from localray.control.services import ErrorChannel, KeyValueStore
from localray.control.stalls import Stalls
from localray.control.task_queues import TaskQueues
from localray.control.workers import Workers
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.ids import JobID
from localray.protocol import messages as m
from localray.protocol.peer import Peer
from localray.protocol.specs import JOBS, Endpoint
from localray.protocol.values import Failure


class Control:
    def __init__(self, config: Config, clock: Clock, facts: tuple[str, Endpoint]) -> None:
        self.config = config
        self.facts = m.ClusterFacts(*facts, config)
        self.delays = delays.parse(config.testing_asio_delay_us)
        self.jobs: dict[bytes, Job] = {}
        self.clients: dict[bytes, ClientRecord] = {}
        self.key_values = KeyValueStore()
        self.errors = ErrorChannel()
        self.history = History()
        self.references = ReferenceTable()
        self.blobs = Blobs(self.references)
        self.packages = Packages(self.references)
        self.nodes = Nodes(config, clock, self._on_node_lost)
        self.scheduler = Scheduler(Placer(), clock)
        self.stalls = Stalls(self.scheduler, config, clock)
        self.workers = Workers(self.scheduler, config, clock, self)
        self.task_queues = TaskQueues(self.scheduler, self.workers)
        self.actors = Actors(self.scheduler, self.workers, self.references)
        self.groups = Groups(self.scheduler, self.workers, clock)
        self.polls = Polls(clock)
        self.living = self.scheduler.placer.nodes
        self.on_first_node: list[Callable[[], object]] = []

    def schedule(self) -> None:
        """Call after each batch of events."""
        self.groups.schedule()
        self.scheduler.schedule(self.workers.find_worker)

    def tick(self) -> None:
        """Call a few times a second."""
        for part in (
            self.nodes,
            self.scheduler,
            self.workers,
            self.task_queues,
            self.groups,
            self.polls,
        ):
            part.tick()
        self.stalls.check()

    def check_invariants(self) -> None:
        self.scheduler.check_invariants()
        self.references.check_invariants()

    # Clients and jobs

    def add_driver(self, peer: Peer, hello: m.JoinAsDriver) -> ClientRecord:
        # With no node on its own host, it is best served by one that shares control's port.
        hosts = (hello.job.host, self.facts.control.host)
        nodes = (self.living or self.nodes.all).values()
        node = min(nodes, key=lambda node: [node.info.host != host for host in hosts])
        id = JobID.from_int(len(self.jobs) + 1).binary()
        job = self.jobs[id] = Job(id, hello, peer, node)
        self.key_values.put(JOBS, id, msgspec.msgpack.encode(job.spec), overwrite=True)
        driver = self.clients[hello.id] = ClientRecord(hello.id, job, node, peer)
        peer.reply(hello, m.Welcome(id, node.info, self.config, list(self.living), hosts[1]))
        if len(self.jobs) == 1 and self.config.prestart_worker_first_driver and node.alive:
            self.workers.prestart(node, job)
        return driver

    def add_worker_client(self, client: ClientRecord) -> None:
        self.clients[client.id] = client
        if len(self.nodes.all) > 1:
            client.send(m.Membership(list(self.living)))

    def end_job(self, driver: ClientRecord) -> None:
        job = driver.job
        job.driver = None
        self._forget(driver)
        self.actors.on_owner_gone(job)
        self.groups.on_job_ended(job)
        self.references.release_all(job)
        self.workers.renew(job)

    def _forget(self, client: ClientRecord, heir: Job | None = None) -> None:
        client.gone, client.has_lost_objects_on_ray = True, heir is None
        del self.clients[client.id]
        self.task_queues.forget(client)
        self.actors.on_owner_gone(client, heir)
        self.blobs.forget(client)
        self.references.forget(client)

    # What Workers asks of us

    def on_worker_exit(self, worker: Worker, retired: bool) -> None:
        if worker.client:
            # Retiring a pooled worker is our idea, so the actors that it made must not suffer.
            inherits = retired and worker.job.driver
            self._forget(worker.client, heir=worker.job if inherits else None)

    def must_stay(self, worker: Worker) -> bool:
        return self.blobs.holds_lineage(worker.client)

    def report(self, type: str, text: str, job: Job) -> None:
        self.errors.publish(type, text, [job])

    # Nodes

    def add_node(self, node: Node) -> None:
        self.living[node.id] = node
        self.nodes.add(node)
        self.scheduler.on_changed(node.resource_pool)
        self.groups.on_node_added()
        self._announce(node)
        node.peer.send(m.Membership(list(self.living)))
        while self.on_first_node:
            self.on_first_node.pop()()

    def _on_node_lost(self, node: Node, announced: bool) -> None:
        del self.living[node.id]
        self.scheduler.on_changed(node.resource_pool)
        explanation = f"Node {node.describe()} has died: {node.info.death}."
        if not announced:
            text = (
                f"{explanation} It has been marked dead because the detector has missed too many "
                "heartbeats from it."
            )
            self.errors.publish("node_removed", text, self.jobs.values())
        self.blobs.on_node_lost(node)
        self.groups.on_node_lost(node)
        self.workers.on_node_lost(node, Failure("NodeDiedError", explanation))
        self._announce(node)

    def _announce(self, node: Node) -> None:
        news = m.NodeNews(node.id, node.alive)
        for client in self.clients.values():
            client.send(news)
        for other in self.living.values():
            other.peer.send(news)
