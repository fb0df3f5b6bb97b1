"""Control's state machines, and the events that concern several of them. No I/O, no clock."""

import math
import time
from collections.abc import Callable
from functools import partial

from localray.control import delays
from localray.control.actors import Actors
from localray.control.blobs import Blobs
from localray.control.deposits import Deposits
from localray.control.drains import Drains
from localray.control.events import Events
from localray.control.groups import Groups
from localray.control.history import History
from localray.control.jobs import Jobs
from localray.control.memory import MemoryGuard
from localray.control.nodes import Nodes
from localray.control.output import RecentOutput
from localray.control.packages import Packages
from localray.control.placement import Placer
from localray.control.polls import Polls
from localray.control.records import ClientRecord, Job, Node, Worker
from localray.control.references import ReferenceTable
from localray.control.scheduler import Scheduler
from localray.control.services import ErrorChannel, KeyValueStore
from localray.control.shared_values import File, SharedValues
from localray.control.stalls import Stalls
from localray.control.statuses import Statuses
from localray.control.tally import Tally
from localray.control.task_queues import TaskQueues
from localray.control.workers import Workers
from localray.core.clock import Clock
from localray.core.config import Config
from localray.protocol import messages as m
from localray.protocol.peer import Peer
from localray.protocol.specs import JOB_SERVER, Endpoint
from localray.protocol.values import Failure

_SHORTAGE_REPEATS = 30  # Seconds without a shortage, after which the next is worth a notice.


class Control:
    def __init__(
        self, config: Config, clock: Clock, facts: tuple[str, Endpoint], file: File | None = None
    ) -> None:
        self.config = config
        self.facts = m.ClusterFacts(*facts, config)
        self.delays = delays.parse(config.testing_asio_delay_us)
        self.clients: dict[bytes, ClientRecord] = {}
        self.key_values = KeyValueStore()
        self.jobs = Jobs(self.key_values, self._on_job_over, self._on_job_forgotten)
        self.errors = ErrorChannel()
        self.events = Events()
        self.history = History()
        self.tally = Tally()
        self.output = RecentOutput()
        self.statuses = Statuses()
        self.deposits = Deposits(clock)
        self.references = ReferenceTable(SharedValues(file, partial(self.tell_everyone, "disk")))
        self.blobs = Blobs(self.references)
        self.packages = Packages(self.references)
        self.nodes = Nodes(config, clock, self._on_node_lost, self._on_node_forgotten)
        self.scheduler = Scheduler(Placer(), clock)
        self.stalls = Stalls(self.scheduler, config, clock)
        self.workers = Workers(self.scheduler, config, clock, self)
        self.task_queues = TaskQueues(self.scheduler, self.workers)
        self.actors = Actors(self.scheduler, self.workers, self.references, self.blobs, self.events)
        self.groups = Groups(self.scheduler, self.workers, clock)
        self.memory = MemoryGuard(self.scheduler, self.workers, config, clock)
        self.polls = Polls(clock)
        self.living: dict[bytes, Node] = {}
        self.drains = Drains(self, clock)
        self.on_first_node: dict[Peer, Callable[[], object]] = {}
        self.call_job_server = _refuse_jobs  # Control's own process replaces this.
        self.timers = (
            self.nodes.tick,
            self.drains.tick,
            self.scheduler.tick,
            self.workers.tick,
            self.task_queues.tick,
            self.groups.tick,
            self.memory.tick,
            self.polls.tick,
            self.stalls.check,
            self._hang_up,
        )
        self._clock = clock
        self._to_hang_up_on: list[Peer] = []  # At the next tick, when their last message is out.

    def schedule(self) -> None:
        """Call after each batch of events."""
        self.groups.schedule()
        self.scheduler.schedule(self.workers.find_worker)

    def tick(self) -> None:
        """Call a few times a second."""
        for timer in self.timers:
            timer()

    def check_invariants(self) -> None:
        self.scheduler.check_invariants()
        self.workers.check_invariants()
        self.references.check_invariants()
        for client in self.clients.values():
            is_there = client.id in self.workers.all or client.job.driver is client.peer
            assert is_there, "a client has outlived its process"

    def tell_everyone(self, type: str, text: str) -> None:
        self.errors.publish(type, text, self.jobs.active.values())

    def on_cannot_accept(self, cause: str) -> str:
        """New processes wait for descriptors, for a while. Returns the notice, if one is due."""
        text = f"the cluster's control process cannot accept new connections. {cause}"
        is_news = self._clock() - self.workers.shortage[1] > _SHORTAGE_REPEATS
        self.workers.shortage = text, math.inf
        notice = f"New workers, actors and drivers wait, because {text}." if is_news else ""
        if notice:
            self.tell_everyone("control_shortage", notice)
        return notice

    def on_accepted(self) -> None:
        text, until = self.workers.shortage
        self.workers.shortage = text, min(until, self._clock())

    def forget_peer(self, peer: Peer) -> None:
        """Drop what any connection may leave behind, even one that never joined."""
        self.on_first_node.pop(peer, None)
        self.errors.subscribers.pop(peer, None)
        self.nodes.waiters.forget(peer)

    # Clients and jobs

    def add_driver(self, peer: Peer, hello: m.JoinAsDriver) -> ClientRecord:
        # With no node on its own host, it is best served by one that shares control's port.
        hosts = (hello.job.host, self.facts.control.host)
        nodes = (self.living or self.nodes.all).values()
        node = min(nodes, key=partial(_distance, *hosts))
        job = self.jobs.add(hello, peer, node)
        command = f"Its driver is pid {job.spec.pid} at {job.spec.ip}: {job.spec.entrypoint}"
        self.events.of_job(job, "INFO", f"has started. {command}")
        driver = self.clients[hello.id] = ClientRecord(hello.id, job, node, peer)
        peer.reply(hello, m.Welcome(job.id, node.info, self.config, list(self.living), hosts[1]))
        self._tell_of_drains(driver)
        is_first = job.number == 1 and job.spec.namespace != JOB_SERVER  # That one has no tasks.
        if is_first and self.config.prestart_worker_first_driver and node.takes_work:
            self.workers.prestart(node, job)
        return driver

    def add_worker_client(self, client: ClientRecord) -> None:
        self.clients[client.id] = client
        if len(self.nodes.all) > 1:
            client.send(m.Membership(list(self.living)))
        self._tell_of_drains(client)

    def _tell_of_drains(self, client: ClientRecord) -> None:
        if self.scheduler.placer.draining:
            client.send(self.drains.news())

    def stop_driver(self, job_id: bytes) -> bool:
        """Its job ends even if its process is frozen, or ignores the signal."""
        if not ((job := self.jobs.active.get(job_id)) and job.driver):
            return False
        job.was_stopped = True
        job.driver.send(m.Terminate())
        self._to_hang_up_on.append(job.driver)
        return True

    def end_job(self, driver: ClientRecord) -> None:
        job = driver.job
        job.driver, job.ended = None, time.time()
        cause = "it was stopped" if job.was_stopped else "its driver has left"
        self.events.of_job(job, "INFO", f"has ended, because {cause}.")
        if count := job.unfinished_jobs:
            text = f"The job server has ended, and its unfinished jobs have failed: {count:,}."
            self.events.add("JOB", "ERROR", text, {})
        self._forget(driver)
        self.actors.on_owner_gone(job)
        self.groups.on_keeper_gone(job)
        self.references.release_all(job)
        self.workers.renew(job)
        job.on_left(job)

    def _hang_up(self) -> None:
        while self._to_hang_up_on:
            self._to_hang_up_on.pop().close()

    def _on_job_over(self, job: Job) -> None:
        """Drop what the job's workers have given it since it ended."""
        self.groups.on_keeper_gone(job)
        self.references.release_all(job)
        job.nodes.clear()

    def _on_job_forgotten(self, job: Job) -> None:
        self.workers.dead.forget(job)
        self.actors.recently_dead.forget(job)
        self.groups.removed.forget(job)
        self.history.forget(job.id)

    def _forget(self, client: ClientRecord, heir: Job | None = None) -> None:
        client.gone, client.has_lost_objects_on_ray = True, heir is None
        del self.clients[client.id]
        self.statuses.forget(client.id)
        self.deposits.forget(client.id)
        self.task_queues.forget(client)
        self.workers.verdict_waiters.forget(client)
        self.groups.waiters.forget(client)
        self.actors.forget_watcher(client)
        self.actors.on_owner_gone(client, heir)
        self.blobs.forget(client)
        self.references.forget(client)
        self.references.forget_abandoned(client.id)

    # What Workers asks of us

    def on_worker_exit(self, worker: Worker, retired: bool) -> None:
        lease, verdict = worker.lease, worker.verdict
        # An actor's death has an event of its own, and so has the end of a node or of a job.
        is_news = worker.node.alive and worker.job.driver and not worker.exited_cleanly
        if is_news and lease and verdict and not lease.demand.is_actor:
            self.events.of_worker(
                worker, "WARNING", f"of tasks has died. {verdict.failure.message}"
            )
        if worker.client:
            # Retiring a pooled worker is our idea, so the actors that it made must not suffer.
            inherits = retired and worker.job.driver
            self._forget(worker.client, heir=worker.job if inherits else None)
        self.groups.on_keeper_gone(worker)

    def must_stay(self, worker: Worker) -> bool:
        return self.blobs.holds_lineage(worker.client)

    def report(self, type: str, text: str, job: Job) -> None:
        self.errors.publish(type, text, [job])

    # Nodes

    def add_node(self, node: Node) -> None:
        self.living[node.id] = self.scheduler.placer.nodes[node.id] = node
        self.events.of_node(node, "INFO", "has joined.")
        self.nodes.add(node)
        self.scheduler.on_node_changed(node)
        self.groups.on_node_added()
        self._announce(node)
        node.peer.send(m.Membership(list(self.living)))
        while self.on_first_node:
            self.on_first_node.popitem()[1]()

    def _on_node_lost(self, node: Node, noticed: str) -> None:
        del self.living[node.id]
        self.scheduler.placer.nodes.pop(node.id, None)
        self.drains.on_node_lost(node)
        self.scheduler.on_node_changed(node)
        explanation = f"Node {node.describe()} has died: {node.info.death}."
        if noticed:
            self.tell_everyone("node_removed", f"{explanation} {noticed}")
            self.events.of_node(node, "ERROR", f"has died, because {node.info.death}.")
        else:
            self.events.of_node(node, "INFO", f"has left, because {node.info.death}.")
        for job in self.jobs.active.values():
            job.nodes.discard(node.id)
        self.blobs.on_node_lost(node)
        self.groups.on_node_lost(node)
        facts = {"preempted": True} if node.drain else {}
        self.workers.on_node_lost(node, Failure("NodeDiedError", explanation, facts=facts))
        self._announce(node)

    def _on_node_forgotten(self, node: Node) -> None:
        self.scheduler.placer.forget(node)

    def _announce(self, node: Node) -> None:
        news = m.NodeNews(node.id, node.alive)
        for client in self.clients.values():
            client.send(news)
        for other in self.living.values():
            other.peer.send(news)


def _distance(own_host: str, head_host: str, node: Node) -> tuple[bool, ...]:
    return node.info.host != own_host, not node.takes_work, node.info.host != head_host


def _refuse_jobs(request: m.JobCall, answer: Callable[[m.JobAnswer | None], object]) -> None:
    reason = b"A runtime in local_mode takes no jobs, since they are processes. Leave that out."
    answer(m.JobAnswer(501, reason) if request.may_start else None)
