"""Finds a worker for each lease: starts them, pools them, retires them and reports their deaths."""

from __future__ import annotations

import itertools
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable

from localray.cluster.control.records import Client, Job, Lease, Node, Worker
from localray.cluster.control.scheduler import Scheduler
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.ids import WorkerID
from localray.core.resources import CPU, UNIT, amount_of
from localray.rpc import sockets
from localray.rpc.connection import Peer
from localray.rpc.messages import KillWorker, Retire, StartWorker, Verdict, WorkerExited
from localray.rpc.specs import WorkerSpec
from localray.rpc.values import Failure

_STARTS_AT_ONCE = 4  # On one node.
_START_ATTEMPTS = 3
_PAUSE_AFTER_FAILURE = 0.2
_VERDICTS_KEPT = 10_000


class _Pool:
    """The workers that can stand in for each other."""

    def __init__(self, key: Hashable, lease: Lease, threads: int) -> None:
        self.key = key
        self.node = lease.node
        self.job = lease.demand.job
        self.env = lease.demand.needs.env
        self.threads = threads
        self.waiting: dict[Lease, None] = {}
        self.starting: set[Worker] = set()
        self.started: set[Worker] = set()
        self.idle: dict[Worker, float] = {}  # Since when. The most recently used comes last.
        self.failures = 0
        self.paused_until = 0.0


class Workers:
    def __init__(
        self,
        scheduler: Scheduler,
        config: Config,
        clock: Clock,
        address: tuple[str, bytes],
        on_exit: Callable[[Worker, bool], None],
    ) -> None:
        self.all: dict[bytes, Worker] = {}
        self._scheduler = scheduler
        self._config = config
        self._clock = clock
        self._address = address  # Of control: as users write it, and its socket.
        self._on_exit = on_exit  # Also told whether it was a pooled worker that retired.
        self._lease_ids = itertools.count(1)
        self._pools: dict[Hashable, _Pool] = {}
        self._pool_of: dict[Worker | Lease, _Pool] = {}
        self._short_handed: dict[_Pool, None] = {}
        self._starting: Counter[Node] = Counter()
        self._deadlines: dict[Worker, tuple[float, Lease | None, str]] = {}
        self._mourners: dict[Worker, list[Callable[[Verdict], object]]] = {}
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()

    # Leases

    def staff(self, lease: Lease) -> None:
        demand = lease.demand
        threads = max(1, amount_of(CPU, demand.needs.resources) // UNIT)
        key: Hashable = (lease.node, demand.job, demand.job.generation, demand.needs.env, threads)
        if demand.is_actor:
            key = lease  # An actor gets a fresh process, all its own.
        if key not in self._pools:
            self._pools[key] = _Pool(key, lease, threads)
        pool = self._pools[key]
        if pool.idle:
            self._assign(lease, pool.idle.popitem()[0])
        else:
            pool.waiting[lease] = None
            self._pool_of[lease] = pool
            self._short_handed[pool] = None
            self._start_some()

    def cancel(self, lease: Lease) -> None:
        """Drop a lease that has no worker yet."""
        pool = self._pool_of.pop(lease)
        del pool.waiting[lease]
        self._scheduler.release(lease)
        for worker in pool.starting if lease.demand.is_actor else ():
            self.kill(worker, "it was no longer needed")
        self._discard_if_empty(pool)

    def end_lease(self, worker: Worker, lease_id: int, retiring: bool) -> None:
        worker.retiring |= retiring
        if worker.lease and worker.lease.id == lease_id:
            self._scheduler.release(worker.lease)
            worker.lease = None
            self._offer(worker)

    def _assign(self, lease: Lease, worker: Worker) -> None:
        lease.worker, worker.lease = worker, lease
        lease.id = next(self._lease_ids)
        lease.demand.on_staffed(lease, worker)

    def _offer(self, worker: Worker) -> None:
        pool = self._pool_of[worker]
        if pool.waiting and not worker.retiring:
            lease = next(iter(pool.waiting))
            del pool.waiting[lease], self._pool_of[lease]
            self._assign(lease, worker)
        elif worker.retiring or pool.job.driver is None:
            self.retire(worker)
        else:
            pool.idle[worker] = self._clock()

    # Starting

    def _start_some(self) -> None:
        for pool in list(self._short_handed):
            if pool.paused_until > self._clock():
                continue
            while len(pool.starting) < len(pool.waiting):
                if self._starting[pool.node] >= _STARTS_AT_ONCE:
                    break
                self._start(pool)
            else:
                del self._short_handed[pool]

    def _start(self, pool: _Pool) -> None:
        node, job, id = pool.node, pool.job, os.urandom(WorkerID.size())
        worker = Worker(id, node, job, sockets.worker_socket(node.info.directory, id))
        self.all[id], self._pool_of[worker] = worker, pool
        pool.starting.add(worker)
        self._starting[node] += 1
        timeout = self._config.worker_register_timeout_seconds
        self.kill_after(timeout, worker, f"it had not started after {timeout:g} seconds")
        spec = WorkerSpec(
            id,
            job.id,
            job.spec,
            node.info,
            *self._address,
            worker.socket,
            self._config,
            pool.env,
            pool.threads,
        )
        node.peer.send(StartWorker(spec))

    def join(self, worker: Worker, peer: Peer, for_orders: bool) -> None:
        if for_orders:
            worker.orders = peer
        else:
            worker.client = Client(worker.id, worker.job, peer)
        if worker.orders and worker.client and not worker.fate:
            pool = self._pool_of[worker]
            self._end_start(worker, pool)
            self._deadlines.pop(worker, None)
            pool.started.add(worker)
            pool.failures = 0
            self._offer(worker)
            self._start_some()

    def _end_start(self, worker: Worker, pool: _Pool) -> None:
        pool.starting.remove(worker)
        self._starting[pool.node] -= 1

    def _on_failed_start(self, pool: _Pool, story: str) -> None:
        pool.failures += 1
        pool.paused_until = self._clock() + _PAUSE_AFTER_FAILURE * min(pool.failures, 10)
        self._short_handed[pool] = None
        working = [worker.lease for worker in pool.started if worker.lease]
        for lease in working:
            self._scheduler.recall(lease)  # Perhaps a process limit: share the workers we have.
        if pool.failures == _START_ATTEMPTS and working:
            pool.job.notify(f"No more workers can be started, so tasks share the others. {story}")
        if pool.failures >= _START_ATTEMPTS and not working:
            failure = Failure("RuntimeEnvSetupError", f"No worker could be started. {story}")
            for demand in {lease.demand: None for lease in pool.waiting}:
                self._scheduler.withdraw(demand)
                demand.on_refused(failure)

    # Ending

    def retire(self, worker: Worker) -> None:
        """Ask a worker to exit. It lingers while tasks that it submitted are unfinished."""
        self._take_out_of_service(worker)
        worker.order(Retire())

    def renew(self, job: Job) -> None:
        """Replace the job's task workers as they fall idle."""
        job.generation += 1
        for worker in [worker for worker in self.all.values() if worker.job is job]:
            if worker in self._pool_of[worker].idle:
                self.retire(worker)
            elif worker.lease and not worker.lease.demand.is_actor:
                self._take_out_of_service(worker)
                self._scheduler.recall(worker.lease)

    def kill(self, worker: Worker, because: str) -> None:
        if not worker.fate:
            worker.fate = because
            self._take_out_of_service(worker)
            worker.node.peer.send(KillWorker(worker.id))

    def kill_after(
        self, delay: float, worker: Worker, because: str, *, if_holding: Lease | None = None
    ) -> None:
        if worker.id in self.all:
            self._deadlines[worker] = (self._clock() + delay, if_holding, because)

    def _take_out_of_service(self, worker: Worker) -> None:
        worker.retiring = True
        self._pool_of[worker].idle.pop(worker, None)

    def when_dead(self, id: bytes, callback: Callable[[Verdict], object]) -> None:
        if worker := self.all.get(id):
            self._mourners.setdefault(worker, []).append(callback)
        else:
            forgotten = Verdict(Failure("WorkerCrashedError", "The worker died long ago."), 0)
            callback(self._verdicts.get(id, forgotten))

    def on_exited(self, report: WorkerExited, kind: str = "WorkerCrashedError") -> None:
        if not (worker := self.all.get(report.worker)):
            return
        self._take_out_of_service(worker)
        for peer in (worker.orders, worker.client and worker.client.peer):
            if peer:
                peer.hang_up()
        del self.all[worker.id]
        self._deadlines.pop(worker, None)

        story = f"The worker process (pid {worker.pid}) {report.how}"
        story += f", because {worker.fate}." if worker.fate else "."
        if report.last_words:
            story += f" Its last lines on stderr:\n{report.last_words}"
        lease, pool = worker.lease, self._pool_of.pop(worker)
        verdict = self._verdicts[worker.id] = Verdict(
            Failure(kind, story), lease.id if lease else 0
        )
        if len(self._verdicts) > _VERDICTS_KEPT:
            self._verdicts.popitem(last=False)

        pool.started.discard(worker)
        if worker in pool.starting:
            self._end_start(worker, pool)
            if pool.waiting:
                self._on_failed_start(pool, story)
        self._discard_if_empty(pool)
        self._on_exit(worker, report.clean and not lease)
        if lease:
            self._scheduler.release(lease)
            lease.demand.on_lost(worker, verdict.failure)
        for callback in self._mourners.pop(worker, ()):
            callback(verdict)
        self._start_some()

    def _discard_if_empty(self, pool: _Pool) -> None:
        if not (pool.waiting or pool.starting or pool.started):
            self._pools.pop(pool.key, None)
            self._short_handed.pop(pool, None)

    def tick(self) -> None:
        moment = self._clock()
        for worker, (deadline, lease, because) in list(self._deadlines.items()):
            if deadline <= moment:
                del self._deadlines[worker]
                if lease is None or worker.lease is lease:
                    self.kill(worker, because)
        self._retire_surplus(moment - self._config.idle_worker_killing_time_threshold_ms / 1000)
        self._start_some()

    def _retire_surplus(self, idle_before: float) -> None:
        """Each node keeps as many idle workers as it has CPUs, the most recently used."""
        idle = [item for pool in self._pools.values() for item in pool.idle.items()]
        kept: Counter[Node] = Counter()
        for worker, since in sorted(idle, key=lambda item: item[1], reverse=True):
            kept[worker.node] += UNIT
            allowance = max(UNIT, worker.node.ledger.total.get(CPU, 0))
            if kept[worker.node] > allowance and since < idle_before:
                self.retire(worker)
