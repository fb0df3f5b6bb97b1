"""Routes each message to the state machine that it concerns. No I/O, and no clock of its own."""

from collections.abc import Callable
from functools import partial

from localray.cluster.control.actors import Actor, Actors
from localray.cluster.control.directory import Directory
from localray.cluster.control.lanes import Lanes
from localray.cluster.control.records import Client, Job, Node, Worker
from localray.cluster.control.scheduler import Scheduler
from localray.cluster.control.stalls import Stalls
from localray.cluster.control.workers import Workers
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.ids import JobID
from localray.rpc import messages as m
from localray.rpc.connection import Peer
from localray.rpc.values import Value

Session = tuple[Callable[[m.Message], None], Callable[[], object]]  # On a message; on the close.

_EXIT_GRACE = 2.0  # Seconds between a worker's socket closing and its process ending.


class Control:
    def __init__(self, config: Config, clock: Clock, address: tuple[str, bytes]) -> None:
        self._config = config
        self._nodes: dict[bytes, Node] = {}  # Dead ones too.
        self._jobs: dict[bytes, Job] = {}
        self._clients: dict[bytes, Client] = {}
        self._early_drivers: list[Callable[[], None]] = []
        self._directory = Directory()
        self._scheduler = Scheduler(clock)
        self._stalls = Stalls(self._scheduler, config, clock)
        self._workers = Workers(self._scheduler, config, clock, address, self._on_worker_exit)
        self._lanes = Lanes(self._scheduler, self._workers)
        self._actors = Actors(self._scheduler, self._workers, self._directory)

    def schedule(self) -> None:
        """Call after each batch of events."""
        self._scheduler.schedule(self._workers.staff)

    def tick(self) -> None:
        """Call a few times a second."""
        self._scheduler.tick()
        self._workers.tick()
        self._lanes.tick()
        self._stalls.check()

    def greet(self, peer: Peer, hello: m.Message) -> Session | None:
        """Take a connection's first message, and say how to handle the rest."""
        match hello:
            case m.JoinAsWorker(id, for_orders) if worker := self._workers.all.get(id):
                self._workers.join(worker, peer, for_orders)
                on_close = partial(self._suspect, worker)
                if for_orders:
                    return partial(self._from_worker, worker), on_close
                assert worker.client
                self._clients[id] = worker.client
                return partial(self._from_client, worker.client), on_close
            case m.JoinAsDriver():
                driver = self._add_driver(peer, hello)
                return partial(self._from_client, driver), partial(self._end_job, driver)
            case m.JoinAsNode(info):
                node = self._add_node(Node(info, peer))
                return partial(self._from_node, node), partial(self._on_node_lost, node)
        return None

    # Jobs

    def _add_driver(self, peer: Peer, hello: m.JoinAsDriver) -> Client:
        job = Job(JobID.from_int(len(self._jobs) + 1).binary(), hello.job, peer, hello.wants_output)
        self._jobs[job.id] = job
        driver = self._clients[hello.id] = Client(hello.id, job, peer)

        def welcome() -> None:
            node = next(iter(self._scheduler.nodes.values()))
            peer.reply(hello, m.Welcome(job.id, node.info, self._config))

        if self._scheduler.nodes:
            welcome()
        else:
            self._early_drivers.append(welcome)
        return driver

    def _end_job(self, driver: Client) -> None:
        job = driver.job
        job.driver = None
        self._forget(driver)
        self._actors.on_owner_gone(job)
        self._directory.release_all(job)
        self._workers.renew(job)

    def _forget(self, client: Client, heir: Job | None = None) -> None:
        client.gone = True
        del self._clients[client.id]
        self._lanes.forget(client)
        self._actors.on_owner_gone(client, heir)
        self._directory.forget(client)

    # Nodes

    def _add_node(self, node: Node) -> Node:
        self._nodes[node.id] = node
        self._scheduler.add_node(node)
        while self._early_drivers:
            self._early_drivers.pop()()
        return node

    def _on_node_lost(self, node: Node) -> None:
        node.info.death = "its daemon has ended"
        self._scheduler.remove_node(node)
        for lease in [lease for lease in node.leases if not lease.worker]:
            self._workers.cancel(lease)
        for worker in [worker for worker in self._workers.all.values() if worker.node is node]:
            self._workers.on_exited(m.WorkerExited(worker.id, "died with its node"))

    def _from_node(self, node: Node, message: m.Message) -> None:
        match message:
            case m.Output(job_id):
                job = self._jobs[job_id]
                if job.driver and job.wants_output:
                    job.driver.send(message)
            case m.WorkerStarted(id, pid):
                self._workers.all[id].pid = pid
            case m.WorkerExited():
                self._workers.on_exited(message)

    # Workers

    def _from_worker(self, worker: Worker, message: m.Message) -> None:
        actor = worker.lease.demand if worker.lease else None
        match message:
            case m.LeaseEnded(lease, retiring):
                self._workers.end_lease(worker, lease, retiring)
            case m.Constructed(failure) if isinstance(actor, Actor):
                self._actors.on_constructed(actor, failure)
            case m.ActorExiting() if isinstance(actor, Actor):
                self._actors.on_exiting(actor)

    def _suspect(self, worker: Worker) -> None:
        """A worker that has closed a socket is about to exit, or else of no use."""
        self._workers.kill_after(_EXIT_GRACE, worker, "it had closed its connections")

    def _on_worker_exit(self, worker: Worker, retired: bool) -> None:
        if worker.client:
            # Retiring a pooled worker is our idea, so the actors that it made must not suffer.
            inherits = retired and worker.job.driver
            self._forget(worker.client, heir=worker.job if inherits else None)

    # Clients

    def _from_client(self, client: Client, message: m.Message) -> None:
        reply, directory = client.peer.reply, self._directory
        match message:
            case m.WantLeases():
                self._lanes.want(client, message)
            case m.Withdraw(lane):
                self._lanes.withdraw(client, lane)
            case m.Blocked(lease_id, blocked):
                lease = self._workers.all[client.id].lease
                if lease and lease.id == lease_id:
                    self._scheduler.set_blocked(lease, blocked)
            case m.Sync():
                reply(message, None)

            case m.Hold(id, for_job=False):
                directory.hold(client, (id,))
            case m.Hold(id, for_job=True):
                directory.hold(client.job if client.job.driver else client, (id,))
            case m.Release(id):
                directory.release(client, id)
            case m.Publish(id, value):
                directory.publish(client, id, value)
            case m.Resolve(id, value):
                directory.resolve(id, value)
            case m.Fetch(ids):
                for id in ids:
                    directory.watch(id, partial(_send_value, client, id))
                reply(message, None)
            case m.AddBlob(id, node):
                directory.add(id, client, partial(self._nodes[node].peer.send, m.Free(id)))
            case m.Escrow(caller, call, ids):
                if caller in self._clients:
                    directory.escrow(self._clients[caller], call + client.id, ids)
                reply(message, None)
            case m.Settle(call, sender):
                directory.settle(client, call + sender)

            case m.CreateActor(spec):
                reply(message, self._actors.create(client, spec))
            case m.WatchActor(id, wanted):
                self._actors.watch(client, id, wanted)
            case m.FindActor(name, namespace):
                reply(message, self._actors.find(namespace, name))
            case m.ListActorNames():
                reply(message, self._actors.names())
            case m.KillActor(id, no_restart):
                self._actors.kill(id, no_restart, partial(reply, message, None))

            case m.AskVerdict(id):
                if worker := self._workers.all.get(id):
                    self._suspect(worker)
                self._workers.when_dead(id, partial(reply, message))
            case m.Cancel(id):
                if submitter := directory.submitter(id):
                    submitter.send(message)
            case m.Interrupt():
                self._relay_interrupt(client, message)
            case m.KillLease(lease_id):
                if (lease := self._lanes.find_lease(client, lease_id)) and lease.worker:
                    self._workers.kill(lease.worker, "its task was cancelled with force=True")
            case m.RenewWorkers():
                self._workers.renew(client.job)
                reply(message, None)
            case m.FlushOutput():
                self._flush_output(client, message)
            case m.ListNodes():
                reply(message, [_status(node) for node in self._nodes.values()])

    def _relay_interrupt(self, caller: Client, request: m.Interrupt) -> None:
        answer = partial(caller.peer.reply, request)
        if worker := self._clients.get(request.worker):
            relayed = m.Interrupt(request.worker, request.call, request.recursive)
            worker.peer.request(relayed, answer, partial(answer, False))
        else:
            answer(False)

    def _flush_output(self, driver: Client, request: m.FlushOutput) -> None:
        waiting = set(self._scheduler.nodes.values())

        def done(node: Node | None, _: None = None) -> None:
            waiting.discard(node)
            if not waiting:
                driver.peer.reply(request, None)

        for node in list(waiting):
            node.peer.request(m.FlushOutput(request.job), partial(done, node), partial(done, node))
        if not self._scheduler.nodes:
            done(None)

    def check_invariants(self) -> None:
        self._scheduler.check_invariants()
        self._directory.check_invariants()


def _send_value(client: Client, id: bytes, value: Value) -> None:
    client.send(m.Resolve(id, value))


def _status(node: Node) -> m.NodeStatus:
    return m.NodeStatus(node.info, tuple(node.ledger.available.items()))
