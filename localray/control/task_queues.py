"""Control's side of the callers' task queues. It sees their leases, never their tasks."""

from localray.control.records import ClientRecord, Demand, Lease, Worker
from localray.control.scheduler import Scheduler
from localray.control.workers import Workers
from localray.protocol.messages import (
    Forfeited,
    Granted,
    Leased,
    Recall,
    Refused,
    WantLeases,
    WorkerLost,
)
from localray.protocol.values import Failure

_ORPHAN_GRACE = 0.1  # Seconds for an idle worker to end a dead caller's lease by itself.


class _QueueDemand(Demand):
    def __init__(self, caller: ClientRecord, wish: WantLeases, task_queues: "TaskQueues") -> None:
        super().__init__(caller, wish.needs, wish.depth, wish.name)
        self.id = wish.task_queue
        self.caller = caller
        self.lag = wish.lag
        self._task_queues = task_queues

    def on_worker_found(self, lease: Lease, worker: Worker) -> None:
        worker.order(Leased(lease.id, self.needs, self.depth, self.lag))
        if lease.recalled_at is not None:
            worker.order(Recall(lease.id))
        self.caller.send(Granted(self.id, lease.id, worker.id, worker.endpoint))

    def on_lost(self, worker: Worker, failure: Failure) -> None:
        self.caller.send(WorkerLost(worker.id))

    def on_forfeited(self, failure: Failure) -> None:
        self.caller.send(Forfeited(self.id, failure))

    def on_refused(self, failure: Failure) -> None:
        self._task_queues.withdraw(self.caller, self.id)
        self.caller.send(Refused(self.id, failure))

    def on_shrunk(self) -> None:
        self._task_queues.maybe_unused[self] = None


class TaskQueues:
    def __init__(self, scheduler: Scheduler, workers: Workers) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._task_queues: dict[ClientRecord, dict[int, _QueueDemand]] = {}
        self.maybe_unused: dict[_QueueDemand, None] = {}

    def want(self, caller: ClientRecord, wish: WantLeases) -> None:
        task_queues = self._task_queues.setdefault(caller, {})
        if wish.task_queue not in task_queues:
            task_queues[wish.task_queue] = _QueueDemand(caller, wish, self)
        task_queue = task_queues[wish.task_queue]
        task_queue.name, task_queue.retriable, task_queue.lag = (
            wish.name,
            wish.retriable,
            wish.lag,
        )
        self._scheduler.want(task_queue, wish.count)

    def withdraw(self, caller: ClientRecord, id: int) -> None:
        if task_queue := self._task_queues.get(caller, {}).get(id):
            self._scheduler.withdraw(task_queue)
            for lease in [lease for lease in task_queue.leases if not lease.worker]:
                self._workers.cancel(lease)

    def find_lease(self, caller: ClientRecord, id: int) -> Lease | None:
        lease = self._workers.leases.get(id)
        return lease if lease and lease.demand.asker is caller else None

    def forget(self, caller: ClientRecord) -> None:
        """The caller is gone, so nobody wants the results of its running tasks."""
        for task_queue in self._task_queues.get(caller, {}).values():
            self.withdraw(caller, task_queue.id)
            for lease in task_queue.leases:
                assert lease.worker
                self._scheduler.recall(lease)
                because = "the process that submitted its task had ended"
                self._workers.kill_after(_ORPHAN_GRACE, lease.worker, because, if_holding=lease)
        self._task_queues.pop(caller, None)

    def tick(self) -> None:
        """Drop the task queues that have gone out of use."""
        while self.maybe_unused:
            task_queue = self.maybe_unused.popitem()[0]
            if not (task_queue.wanted or task_queue.leases):
                self._task_queues.get(task_queue.caller, {}).pop(task_queue.id, None)
