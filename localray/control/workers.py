"""Finds a worker for each lease: starts them, pools them, retires them and reports their deaths."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from typing import Protocol
from weakref import WeakValueDictionary

from localray.control.pools import Build, Kind, NodeWorkers, Pool
from localray.control.recent import Recent, footprint
from localray.control.records import ENDED_KEPT, Job, Lease, Node, Worker
from localray.control.scheduler import Scheduler
from localray.control.waiters import Waiters
from localray.control.warming import Warming
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.ids import WorkerID
from localray.core.resources import CPU, UNIT, amount_of
from localray.protocol import addresses
from localray.protocol.messages import (
    KillWorker,
    LeaseEnded,
    Retire,
    StartDelayed,
    StartWorker,
    Verdict,
    WorkerExited,
)
from localray.protocol.specs import WorkerSpec
from localray.protocol.values import Failure
from localray.shipping import runtime_env

_CLASS_LOAD_TIME = 3.0  # Seconds for which an actor that loads its class still counts as starting.
_START_ATTEMPTS = 3
_PAUSE_AFTER_FAILURE = 0.2
# A late caller that finds its worker dead learns from these lease ids that its task never ran.
_UNUSED_IDS_KEPT = 16
_EXIT_GRACE = 2.0  # Seconds between a worker's socket closing and its process ending.


class Supervisor(Protocol):
    def on_worker_exit(self, worker: Worker, retired: bool) -> None: ...
    def must_stay(self, worker: Worker) -> bool: ...
    def report(self, type: str, text: str, job: Job) -> None: ...


class Workers:
    def __init__(
        self,
        scheduler: Scheduler,
        config: Config,
        clock: Clock,
        supervisor: Supervisor,
    ) -> None:
        self.all: dict[bytes, Worker] = {}
        self.dead: Recent[bytes, Worker] = Recent(ENDED_KEPT)
        self.leases: dict[int, Lease] = {}  # Those that a worker has now.
        # Why control last could not accept a connection, and until when.
        self.shortage = "", -math.inf
        self._scheduler = scheduler
        self._config = config
        self._clock = clock
        self._supervisor = supervisor
        self._warming = Warming()
        self._lease_ids = itertools.count(1)
        self._pools: dict[Kind, Pool] = {}
        self._builds: WeakValueDictionary[tuple[Node, str], Build] = WeakValueDictionary()
        self._pool_of: dict[Worker | Lease, Pool] = {}
        self._node_workers: WeakValueDictionary[Node, NodeWorkers] = WeakValueDictionary()
        # `tick` visits only these nodes, which may have workers to start or retire as time passes.
        self._nodes_to_tick: dict[NodeWorkers, None] = {}
        self._deadlines: dict[Worker, tuple[float, Lease | None, str]] = {}
        self.verdict_waiters: Waiters[Worker, Callable[[Verdict], object]] = Waiters()

    # Leases

    def find_worker(self, lease: Lease) -> None:
        demand = lease.demand
        threads = max(1, amount_of(CPU, demand.needs.resources) // UNIT)
        job, only_for = demand.job, lease if demand.is_actor else None
        node, env = lease.resource_pool.node, demand.needs.env
        gpus = tuple(gpu for gpu in node.devices if gpu in lease.gpus)
        pool = self._pool(Kind(node, job, job.generation, env, threads, gpus, only_for))
        if pool.idle:
            worker = pool.idle.popitem()[0]
            del pool.node_workers.idle[worker]
            self._assign(lease, worker)
        else:
            pool.waiting[lease] = None
            self._pool_of[lease] = pool
            pool.node_workers.add_lacking(pool)
            self._start_some(pool.node_workers)

    def prestart(self, node: Node, job: Job) -> None:
        """Have a worker ready for the first ordinary task, unless its packages are yet to come."""
        if job.spec.project and node.info.host != job.spec.host:
            return
        if CPU in node.resource_pool.ledger.total and not runtime_env.shipped(job.spec.env):
            self._start(self._pool(Kind(node, job, job.generation, job.spec.env, 1, ())))

    def is_building(self, lease: Lease) -> bool:
        return self._pool_of[lease].is_building

    def is_idle(self, worker: Worker) -> bool:
        return worker in self._pool_of[worker].idle

    def _pool(self, kind: Kind) -> Pool:
        if kind not in self._pools:
            build = self._builds.setdefault((kind.node, kind.env), Build(kind.env))
            node_workers = self._node_workers.setdefault(kind.node, NodeWorkers(kind.node))
            self._pools[kind] = Pool(kind, build, node_workers)
        return self._pools[kind]

    def cancel(self, lease: Lease) -> None:
        """Drop a lease that has no worker yet."""
        pool = self._pool_of.pop(lease)
        del pool.waiting[lease]
        self._scheduler.release(lease)
        is_useless = lease.demand.is_actor or (pool.is_building and not pool.waiting)
        for worker in pool.starting if is_useless else ():
            self.kill(worker, "it was no longer needed")
        self._discard_if_empty(pool)

    def end_lease(self, worker: Worker, ended: LeaseEnded) -> None:
        worker.retiring |= ended.retiring
        lease = worker.lease
        if lease is None or lease.id != ended.lease:
            return
        worker.lease = None
        del self.leases[lease.id]
        if ended.lapsed:
            worker.unused_lease_ids = (*worker.unused_lease_ids, lease.id)[-_UNUSED_IDS_KEPT:]
        if lease.gpus and ended.retiring and not ended.lingering:
            worker.spent_lease = lease  # A process frees a GPU's memory only by exiting.
        else:
            self._scheduler.release(lease)
        self._offer(worker)

    def _assign(self, lease: Lease, worker: Worker) -> None:
        lease.worker, worker.lease = worker, lease
        lease.id = next(self._lease_ids)
        self.leases[lease.id] = lease
        lease.demand.on_worker_found(lease, worker)

    def _offer(self, worker: Worker) -> None:
        pool = self._pool_of[worker]
        if pool.waiting and not worker.retiring:
            lease = next(iter(pool.waiting))
            del pool.waiting[lease], self._pool_of[lease]
            self._assign(lease, worker)
        elif (
            worker.retiring or pool.job.driver is None or pool.kind.generation < pool.job.generation
        ):
            self.retire(worker)
        else:
            pool.idle[worker], pool.node_workers.idle[worker] = None, self._clock()
            if len(pool.node_workers.idle) > pool.node_workers.most_idle:
                self._nodes_to_tick[pool.node_workers] = None

    # Starting

    def _start_some(self, node_workers: NodeWorkers) -> None:
        self._nodes_to_tick[node_workers] = None
        while pool := node_workers.next_to_start(self._clock()):
            self._start(pool)

    def _start(self, pool: Pool) -> None:
        kind, node, id = pool.kind, pool.node, os.urandom(WorkerID.size())
        worker = Worker(id, node, pool.job, addresses.worker_socket(node.info.directory, id))
        self.all[id], self._pool_of[worker] = worker, pool
        pool.starting[worker] = pool.job.workers[worker] = None
        pool.job.nodes.add(node.id)
        if pool.is_building:
            pool.build.workers.add(worker)
        else:
            pool.node_workers.starting[worker] = math.inf
        self._set_start_deadline(worker, pool)
        family = pool.job, kind.env, kind.threads
        if kind.only_for and self._warming.is_new_class(*family, kind.class_name):
            until = self._clock() + self._config.worker_register_timeout_seconds
            pool.node_workers.first_loaders[worker] = kind, until
        spec = WorkerSpec(
            id,
            pool.job.id,
            pool.job.spec.directory,
            node.info,
            pool.job.spec.host,
            worker.endpoint.path,
            self._config,
            kind.env,
            kind.threads,
            kind.gpus,
            self._warming.preload_for(*family),
        )
        node.peer.send(StartWorker(spec))

    def _set_start_deadline(self, worker: Worker, pool: Pool) -> None:
        timeout = self._config.worker_register_timeout_seconds
        if pool.is_building:
            timeout = runtime_env.setup_timeout(pool.kind.env)
        self.kill_after(timeout, worker, f"it had not started after {timeout:g} seconds")

    def on_start_delayed(self, report: StartDelayed) -> None:
        """Time spent waiting for a template does not count. The daemon bounds that wait."""
        workers = [self.all[id] for id in report.workers if id in self.all]
        for worker in workers:
            pool = self._pool_of[worker]
            if worker not in pool.starting:
                continue  # It has overtaken this report. A new deadline would kill it at work.
            self._set_start_deadline(worker, pool)
            if pool.node_workers.starting.pop(worker, None):
                pool.node_workers.delayed[worker] = pool.kind
        if workers and report.notice:
            workers[0].job.notify(report.notice)

    def on_joined(self, worker: Worker) -> None:
        """A worker counts as started once both of its connections to control have joined."""
        if worker.orders and worker.client and not worker.kill_reason:
            pool = self._pool_of[worker]
            self._end_start(worker, pool)
            if pool.kind.only_for:
                # An actor counts as starting until it has loaded its class and reported its
                # imports, so that the workers after it may come from a warm template.
                pool.node_workers.starting[worker] = self._clock() + _CLASS_LOAD_TIME
            self._deadlines.pop(worker, None)
            pool.started[worker] = None
            pool.failures, pool.build.is_done = 0, True
            self._offer(worker)
            self._start_some(pool.node_workers)

    def _end_start(self, worker: Worker, pool: Pool) -> None:
        del pool.starting[worker]
        pool.build.workers.discard(worker)
        pool.node_workers.delayed.pop(worker, None)
        pool.node_workers.starting.pop(worker, None)

    def on_imported(self, worker: Worker, modules: list[str]) -> None:
        pool = self._pool_of[worker]
        kind = pool.kind
        self._warming.on_imported(worker, kind.env, kind.threads, modules)
        if was_first := pool.node_workers.first_loaders.pop(worker, None):
            self._warming.on_class_loaded(kind.job, kind.env, kind.threads, kind.class_name)
        if pool.node_workers.starting.pop(worker, None) or was_first:
            self._start_some(pool.node_workers)

    def _on_failed_start(self, pool: Pool, explanation: str) -> None:
        pool.failures += 1
        pool.last_failure = explanation
        pool.paused_until = self._clock() + _PAUSE_AFTER_FAILURE * min(pool.failures, 10)
        pool.node_workers.add_lacking(pool)
        working = [worker.lease for worker in pool.started if worker.lease]
        # The cause may be a limit on processes, so let the waiting leases share existing workers.
        for lease in working:
            self._scheduler.recall(lease)
        if pool.failures < _START_ATTEMPTS:
            return
        hopeless = self._waiting_in_vain(pool, working)
        failure = Failure("RuntimeEnvSetupError", f"No worker could be started. {explanation}")
        for demand in {lease.demand: None for lease in hopeless}:
            self._scheduler.withdraw(demand)
            demand.on_refused(failure)
        if pool.failures == _START_ATTEMPTS and not hopeless:
            pool.job.notify(
                f"No more workers can be started, so tasks share the others. {explanation}"
            )

    def _waiting_in_vain(self, pool: Pool, working: list[Lease]) -> list[Lease]:
        """The leases that no working worker will serve, since those seem to wait for them."""
        long_ago = self._clock() - self._config.worker_register_timeout_seconds
        if not all(lease.blocked for lease in working):
            return []
        if all(lease.blocked_changed_at < long_ago for lease in working):
            return list(pool.waiting)
        # A parent that waits with a timeout, again and again, is never blocked for long.
        parents = {worker.client for worker in pool.started if worker.lease}
        return [w for w in pool.waiting if w.demand.asker in parents and w.granted_at < long_ago]

    # Ending

    def retire(self, worker: Worker) -> None:
        """Ask a worker to exit. It lingers while tasks that it submitted are unfinished."""
        self._take_out_of_service(worker)
        worker.order(Retire())

    def renew(self, job: Job) -> None:
        """Replace the job's task workers as they fall idle."""
        job.generation += 1
        self._warming.forget(job)
        for worker in list(job.workers):
            if self.is_idle(worker):
                self.retire(worker)
            elif worker.lease and not worker.lease.demand.is_actor:
                self._take_out_of_service(worker)
                self._scheduler.recall(worker.lease)

    def kill(self, worker: Worker, because: str, kind: str = "WorkerCrashedError") -> None:
        if not worker.kill_reason:
            worker.kill_reason, worker.kill_error = because, kind
            self._take_out_of_service(worker)
            worker.node.peer.send(KillWorker(worker.id))

    def kill_after(
        self, delay: float, worker: Worker, because: str, *, if_holding: Lease | None = None
    ) -> None:
        if worker.id in self.all:
            self._deadlines[worker] = (self._clock() + delay, if_holding, because)

    def _take_out_of_service(self, worker: Worker) -> None:
        worker.retiring = True
        pool = self._pool_of[worker]
        pool.idle.pop(worker, None)
        pool.node_workers.idle.pop(worker, None)

    def when_dead(self, id: bytes, asker: object, callback: Callable[[Verdict], object]) -> None:
        if worker := self.all.get(id):
            self.verdict_waiters.add(worker, asker, callback)
        else:
            forgotten = Verdict(Failure("WorkerCrashedError", "The worker died long ago."), 0)
            dead = self.dead.get(id)
            callback((dead and dead.verdict) or forgotten)

    def on_exited(self, report: WorkerExited) -> None:
        if not (worker := self.all.get(report.worker)):
            return
        explanation = f"The worker process (pid {worker.pid}) {report.how}"
        explanation += f", because {worker.kill_reason}." if worker.kill_reason else "."
        if report.last_words:  # Another job may print them, as Serve's shared proxy does.
            explanation += f" Its last lines on stderr:\n{worker.job.mask(report.last_words)}"
        worker.exited_cleanly, worker.receipt = report.clean, report.receipt
        failure = Failure(worker.kill_error, explanation)
        if any(peer.is_remote for peer in worker.open_peers()):
            worker.pending_exit = failure
            self._take_out_of_service(worker)
            for peer in worker.open_peers():
                peer.close_when_heard()
        else:
            self._record_death(worker, failure)

    def on_hung_up(self, worker: Worker) -> None:
        if not worker.pending_exit:
            self.suspect(worker)
        elif not worker.open_peers():
            self._record_death(worker, worker.pending_exit)

    def suspect(self, worker: Worker) -> None:
        """A worker has closed a socket. Kill it unless it exits soon, since it is of no use."""
        self.kill_after(_EXIT_GRACE, worker, "it had closed its connections")

    def on_node_lost(self, node: Node, failure: Failure) -> None:
        for pool in [pool for pool in self._pools.values() if pool.node is node]:
            for lease in list(pool.waiting):
                self.cancel(lease)
                lease.demand.on_forfeited(failure)
        lost = [worker for worker in self.all.values() if worker.node is node]
        for worker in lost:
            worker.kill_reason = "its node died"
            self._take_out_of_service(worker)
        for worker in lost:
            self._record_death(worker, failure)

    def _record_death(self, worker: Worker, failure: Failure) -> None:
        self._take_out_of_service(worker)
        worker.pending_exit = None
        for peer in worker.open_peers():
            peer.hang_up()
        self.dead.add(worker.id, self.all.pop(worker.id), footprint(failure), worker.job)
        self._deadlines.pop(worker, None)
        lease, pool = worker.lease, self._pool_of[worker]
        counts, lapsed = bool(worker.kill_reason), worker.unused_lease_ids
        verdict = Verdict(failure, lease.id if lease else 0, counts, lapsed, worker.receipt)
        worker.verdict = verdict
        self.leases.pop(verdict.lease, None)

        pool.started.pop(worker, None)
        pool.node_workers.first_loaders.pop(worker, None)
        pool.node_workers.starting.pop(worker, None)
        if worker in pool.starting:
            self._end_start(worker, pool)
            if pool.waiting:
                self._on_failed_start(pool, failure.message)
        self._discard_if_empty(pool)
        self._supervisor.on_worker_exit(worker, retired=worker.exited_cleanly and not lease)
        for held in filter(None, (lease, worker.spent_lease)):
            self._scheduler.release(held)
        if lease:
            lease.demand.on_lost(worker, failure)
        # This comes late because releasing the worker's refs may end its own actor, and ending an
        # actor looks up its worker's pool.
        del self._pool_of[worker]
        worker.lease = worker.spent_lease = worker.orders = worker.client = None
        for callback in self.verdict_waiters.pop(worker):
            callback(verdict)
        del worker.job.workers[worker]
        worker.job.on_left(worker.job)
        self._start_some(pool.node_workers)

    def _discard_if_empty(self, pool: Pool) -> None:
        if not (pool.waiting or pool.starting or pool.started):
            self._pools.pop(pool.kind, None)
            pool.node_workers.remove_lacking(pool)

    def tick(self) -> None:
        moment = self._clock()
        for worker, (deadline, lease, because) in list(self._deadlines.items()):
            if deadline > moment:
                continue
            del self._deadlines[worker]
            pool = self._pool_of[worker]
            if worker in pool.starting and not (pool.is_building or worker.kill_reason):
                because = self._report_slow_start(worker, because)
            if lease is None or worker.lease is lease:
                self.kill(worker, because)
        idle_before = moment - self._config.idle_worker_killing_time_threshold_ms / 1000
        for node_workers in list(self._nodes_to_tick):
            node_workers.drop_expired(moment)
            self._retire_surplus(node_workers, idle_before)
            self._start_some(node_workers)
            if not (
                node_workers.starting
                or node_workers.lacking_workers
                or len(node_workers.idle) > node_workers.most_idle
            ):
                del self._nodes_to_tick[node_workers]

    def _report_slow_start(self, worker: Worker, because: str) -> str:
        """Returns the reason to kill the worker, with its cause if that is known."""
        shortage, until = self.shortage
        if self._clock() - until < self._config.worker_register_timeout_seconds + _EXIT_GRACE:
            return f"{because}: {shortage}"
        text = (
            f"Worker {worker.pid} is being killed, because {because}. The process is still "
            "alive, probably it's hanging during start."
        )
        self._supervisor.report("worker_start_timeout", text, worker.job)
        return because

    def pools(self) -> list[Pool]:
        return list(self._pools.values())

    def check_invariants(self) -> None:
        placer = self._scheduler.placer
        for node in (placer.nodes | placer.draining).values():
            for resource_pool in (node.resource_pool, *node.bundles):
                for lease in resource_pool.leases:
                    is_served = (
                        lease.worker.id in self.all if lease.worker else lease in self._pool_of
                    )
                    assert is_served, "a lease has no worker, and waits for none"
        assert all(worker in self._pool_of for worker in self.all.values()), "a worker has no pool"

    def _retire_surplus(self, node_workers: NodeWorkers, idle_before: float) -> None:
        """Each node keeps its most recently used idle workers, as many as it has CPUs."""
        for worker, since in list(node_workers.idle.items())[: -node_workers.most_idle]:
            if since < idle_before and not self._supervisor.must_stay(worker):
                self.retire(worker)
