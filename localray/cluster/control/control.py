"""Control's state machines, and the events that concern several of them. No I/O, no clock."""

from collections.abc import Callable

import msgspec

from localray.cluster.control import delays
from localray.cluster.control.actors import Actors
from localray.cluster.control.blobs import Blobs
from localray.cluster.control.directory import Directory
from localray.cluster.control.groups import Groups
from localray.cluster.control.lanes import Lanes
from localray.cluster.control.nodes import Nodes
from localray.cluster.control.packages import Packages
from localray.cluster.control.placement import Placer
from localray.cluster.control.polls import Polls
from localray.cluster.control.records import Client, Job, Node, Worker
from localray.cluster.control.scheduler import Scheduler
from localray.cluster.control.services import ErrorChannel, History, KeyValueStore
from localray.cluster.control.stalls import Stalls
from localray.cluster.control.surveys import Surveys
from localray.cluster.control.workers import Workers
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.ids import JobID
from localray.rpc import messages as m
from localray.rpc.connection import Peer
from localray.rpc.specs import JOBS, Endpoint
from localray.rpc.values import Failure


class Control:
    def __init__(self, config: Config, clock: Clock, facts: tuple[str, Endpoint]) -> None:
        self.config = config
        self.facts = m.ClusterFacts(*facts, config)
        self.delays = delays.parse(config.testing_asio_delay_us)
        self.jobs: dict[bytes, Job] = {}
        self.clients: dict[bytes, Client] = {}
        self.key_values = KeyValueStore()
        self.errors = ErrorChannel()
        self.history = History()
        self.directory = Directory()
        self.blobs = Blobs(self.directory)
        self.packages = Packages(self.directory)
        self.nodes = Nodes(config, clock, self._on_node_lost)
        self.scheduler = Scheduler(Placer(), clock)
        self.stalls = Stalls(self.scheduler, config, clock)
        self.workers = Workers(self.scheduler, config, clock, self)
        self.lanes = Lanes(self.scheduler, self.workers)
        self.actors = Actors(self.scheduler, self.workers, self.directory)
        self.groups = Groups(self.scheduler, self.workers, clock)
        self.polls = Polls(clock)
        self.surveys = Surveys(self, self.polls)
        self.living = self.scheduler.placer.nodes
        self.on_first_node: list[Callable[[], object]] = []

    def schedule(self) -> None:
        """Call after each batch of events."""
        self.groups.schedule()
        self.scheduler.schedule(self.workers.staff)

    def tick(self) -> None:
        """Call a few times a second."""
        for part in (self.nodes, self.scheduler, self.workers, self.lanes, self.groups, self.polls):
            part.tick()
        self.stalls.check()

    def check_invariants(self) -> None:
        self.scheduler.check_invariants()
        self.directory.check_invariants()

    # Clients and jobs

    def add_driver(self, peer: Peer, hello: m.JoinAsDriver) -> Client:
        # With no node on its own host, it is best served by one that shares control's port.
        hosts = (hello.job.host, self.facts.control.host)
        nodes = (self.living or self.nodes.all).values()
        node = min(nodes, key=lambda node: [node.info.host != host for host in hosts])
        id = JobID.from_int(len(self.jobs) + 1).binary()
        job = self.jobs[id] = Job(id, hello, peer, node)
        self.key_values.put(JOBS, id, msgspec.msgpack.encode(job.spec), overwrite=True)
        driver = self.clients[hello.id] = Client(hello.id, job, node, peer)
        peer.reply(hello, m.Welcome(id, node.info, self.config, list(self.living), hosts[1]))
        if len(self.jobs) == 1 and self.config.prestart_worker_first_driver and node.alive:
            self.workers.prestart(node, job)
        return driver

    def add_worker_client(self, client: Client) -> None:
        self.clients[client.id] = client
        if len(self.nodes.all) > 1:
            client.send(m.Membership(list(self.living)))

    def end_job(self, driver: Client) -> None:
        job = driver.job
        job.driver = None
        self._forget(driver)
        self.actors.on_owner_gone(job)
        self.groups.on_job_ended(job)
        self.directory.release_all(job)
        self.workers.renew(job)

    def _forget(self, client: Client, heir: Job | None = None) -> None:
        client.gone, client.is_missed = True, heir is None
        del self.clients[client.id]
        self.lanes.forget(client)
        self.actors.on_owner_gone(client, heir)
        self.blobs.forget(client)
        self.directory.forget(client)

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
        self.scheduler.on_changed(node.site)
        self.groups.on_node_added()
        self._announce(node)
        node.peer.send(m.Membership(list(self.living)))
        while self.on_first_node:
            self.on_first_node.pop()()

    def _on_node_lost(self, node: Node, announced: bool) -> None:
        del self.living[node.id]
        self.scheduler.on_changed(node.site)
        story = f"Node {node.describe()} has died: {node.info.death}."
        if not announced:
            text = (
                f"{story} It has been marked dead because the detector has missed too many "
                "heartbeats from it."
            )
            self.errors.publish("node_removed", text, self.jobs.values())
        self.blobs.on_node_lost(node)
        self.groups.on_node_lost(node)
        self.workers.on_node_lost(node, Failure("NodeDiedError", story))
        self._announce(node)

    def _announce(self, node: Node) -> None:
        news = m.NodeNews(node.id, node.alive)
        for client in self.clients.values():
            client.send(news)
        for other in self.living.values():
            other.peer.send(news)
