"""Control's side of the callers' task queues. It sees their leases, never their tasks."""

from localray.cluster.control.records import Client, Demand, Lease, Worker
from localray.cluster.control.scheduler import Scheduler
from localray.cluster.control.workers import Workers
from localray.rpc.messages import (
    Forfeited,
    Granted,
    Leased,
    Recall,
    Refused,
    WantLeases,
    WorkerLost,
)
from localray.rpc.values import Failure

_ORPHAN_GRACE = 0.1  # Seconds for an idle worker to end a dead caller's lease by itself.
_SWEPT_AT_ONCE = 200


class _Lane(Demand):
    def __init__(self, caller: Client, wish: WantLeases, lanes: "Lanes") -> None:
        super().__init__(caller, wish.needs, wish.depth, wish.name)
        self.id = wish.lane
        self.caller = caller
        self.patience = wish.patience
        self._lanes = lanes

    def on_staffed(self, lease: Lease, worker: Worker) -> None:
        worker.order(Leased(lease.id, self.needs, self.depth, self.patience))
        if lease.recalled_at is not None:
            worker.order(Recall(lease.id))
        self.caller.send(Granted(self.id, lease.id, worker.id, worker.endpoint))

    def on_lost(self, worker: Worker, failure: Failure) -> None:
        self.caller.send(WorkerLost(worker.id))

    def on_forfeited(self, failure: Failure) -> None:
        self.caller.send(Forfeited(self.id, failure))

    def on_refused(self, failure: Failure) -> None:
        self._lanes.withdraw(self.caller, self.id)
        self.caller.send(Refused(self.id, failure))


class Lanes:
    def __init__(self, scheduler: Scheduler, workers: Workers) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._lanes: dict[Client, dict[int, _Lane]] = {}
        self._unswept: list[Client] = []

    def want(self, caller: Client, wish: WantLeases) -> None:
        lanes = self._lanes.setdefault(caller, {})
        if wish.lane not in lanes:
            lanes[wish.lane] = _Lane(caller, wish, self)
        lane = lanes[wish.lane]
        lane.name, lane.retriable, lane.patience = wish.name, wish.retriable, wish.patience
        self._scheduler.want(lane, wish.count)

    def withdraw(self, caller: Client, id: int) -> None:
        if lane := self._lanes.get(caller, {}).get(id):
            self._scheduler.withdraw(lane)
            for lease in [lease for lease in lane.leases if not lease.worker]:
                self._workers.cancel(lease)

    def find_lease(self, caller: Client, id: int) -> Lease | None:
        lanes = self._lanes.get(caller, {}).values()
        return next((lease for lane in lanes for lease in lane.leases if lease.id == id), None)

    def forget(self, caller: Client) -> None:
        """The caller is gone, so nobody wants the results of its running tasks."""
        for lane in self._lanes.get(caller, {}).values():
            self.withdraw(caller, lane.id)
            for lease in lane.leases:
                assert lease.worker
                self._scheduler.recall(lease)
                because = "the process that submitted its task had ended"
                self._workers.kill_after(_ORPHAN_GRACE, lease.worker, because, if_holding=lease)
        self._lanes.pop(caller, None)

    def tick(self) -> None:
        """Drop the lanes that are out of use, of a few callers at a time."""
        self._unswept = self._unswept or list(self._lanes)
        for caller in [self._unswept.pop() for _ in self._unswept[:_SWEPT_AT_ONCE]]:
            lanes = self._lanes.get(caller, {})
            for lane in [lane for lane in lanes.values() if not (lane.wanted or lane.leases)]:
                del lanes[lane.id]
            if not lanes:
                self._lanes.pop(caller, None)
