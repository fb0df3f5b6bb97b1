"""Deals with a node that is nearly out of memory, before the kernel does.

Control kills one worker after another for as long as that lasts. The cause may lie elsewhere, and
retries would then be killed as fast as they start. So once a kill has cost work, the nodes of that
host that are short of memory get no new work, until that passes or control's patience ends.
"""

from collections.abc import Iterable

from localray.control.records import Job, Node, Worker
from localray.control.scheduler import Scheduler
from localray.control.workers import Workers
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.text import byte_size
from localray.protocol.messages import MemoryPressure

_PATIENCE = 120  # Periods of the memory monitor. By default that makes 30 seconds.
_EXPLAIN_AFTER = 1.0  # Seconds. A shortage that the kill itself has ended needs no notice.
_MISSED_REPORTS = 3  # A shortage is over when this many reports of it have failed to come.
_SHORTEST_PERIOD = 0.25  # Seconds. A busy daemon may be this late, whatever its setting.


class _Shortage:
    """One host's, from the first kill that cost work."""

    def __init__(self, job: Job, moment: float) -> None:
        self.began = self.last_reported = moment
        self.untold: Job | None = job
        self.paused: dict[Node, None] = {}


class MemoryGuard:
    def __init__(
        self, scheduler: Scheduler, workers: Workers, config: Config, clock: Clock
    ) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._config = config
        self._clock = clock
        self._period = config.memory_monitor_refresh_ms / 1000
        self._patience = _PATIENCE * self._period
        self._shortages: dict[str, _Shortage] = {}

    def on_pressure(self, node: Node, pressure: MemoryPressure) -> None:
        moment, host = self._clock(), node.info.host
        usage = (
            f"{byte_size(pressure.used)} of {byte_size(pressure.limit)} were in use, and "
            f"memory_usage_threshold is {self._config.memory_usage_threshold:g}"
        )
        victim = self._kill_one(node, usage)
        if victim and victim.lease:
            self._shortages.setdefault(host, _Shortage(victim.job, moment))
        if not (shortage := self._shortages.get(host)):
            return
        shortage.last_reported = moment
        if moment - shortage.began < self._patience and node not in shortage.paused:
            shortage.paused[node] = None
            self._set_paused(node, True)
        if shortage.untold and shortage.paused and moment - shortage.began > _EXPLAIN_AFTER:
            shortage.untold.notify(
                f"Node {node.describe()} is still low on memory after a worker was killed: "
                f"{usage}. Retries and other new work wait for that to pass, for at most "
                f"{self._patience:g} seconds. Free some memory, in the driver or elsewhere."
            )
            shortage.untold = None

    def tick(self) -> None:
        moment = self._clock()
        silence = _MISSED_REPORTS * max(self._period, _SHORTEST_PERIOD)
        for host, shortage in list(self._shortages.items()):
            if is_over := moment - shortage.last_reported > silence:
                del self._shortages[host]
            while shortage.paused and (is_over or moment - shortage.began >= self._patience):
                self._set_paused(shortage.paused.popitem()[0], False)

    def _kill_one(self, node: Node, usage: str) -> Worker | None:
        workers = self._workers.all.values()
        if any(worker.kill_reason for worker in workers):
            return None  # That worker's exit may free enough, even on another node of this host.
        if victim := _cheapest_to_kill(w for w in workers if w.node is node and w.client):
            because = (
                f"its node was running low on memory: {usage}. Use less memory, or run fewer at "
                "once by asking for more num_cpus"
            )
            self._workers.kill(victim, because, "OutOfMemoryError")
        return victim

    def _set_paused(self, node: Node, is_paused: bool) -> None:
        node.is_short_of_memory = is_paused
        for resource_pool in (node.resource_pool, *node.bundles) if node.alive else ():
            # Without this, the caller would send its retry under another of its leases.
            for lease in list(resource_pool.recallable) if is_paused else ():
                self._scheduler.recall(lease)
            self._scheduler.on_changed(resource_pool)


def _cheapest_to_kill(workers: Iterable[Worker]) -> Worker | None:
    """Prefer an idle worker, then one whose work can be retried, and among equals the newest."""

    def cost(worker: Worker) -> tuple[int, bool, float]:
        if (lease := worker.lease) is None:
            return 0, False, 0
        return 1 if lease.demand.retriable else 2, lease.demand.is_actor, -lease.granted_at

    return min(workers, key=cost, default=None)
