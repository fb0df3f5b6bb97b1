"""Chooses which worker to end when a node is nearly out of memory, before the kernel chooses."""

from collections.abc import Iterable

from localray.control.records import Node, Worker
from localray.control.workers import Workers
from localray.core.text import byte_size
from localray.protocol.messages import MemoryPressure


def relieve(workers: Workers, node: Node, pressure: MemoryPressure, threshold: float) -> None:
    if any(worker.kill_reason for worker in workers.all.values()):
        return  # That worker's exit may free enough, even on another node of the same machine.
    victim = _cheapest_to_kill(w for w in workers.all.values() if w.node is node and w.client)
    if victim:
        because = (
            f"its node was running low on memory: {byte_size(pressure.used)} of "
            f"{byte_size(pressure.limit)} were in use, and memory_usage_threshold is "
            f"{threshold:g}. Use less memory, or run fewer at once by asking for more num_cpus"
        )
        workers.kill(victim, because, "OutOfMemoryError")


def _cheapest_to_kill(workers: Iterable[Worker]) -> Worker | None:
    """Prefer an idle worker, then one whose work can be retried, and among equals the newest."""

    def cost(worker: Worker) -> tuple[int, bool, float]:
        if (lease := worker.lease) is None:
            return 0, False, 0
        return 1 if lease.demand.retriable else 2, lease.demand.is_actor, -lease.granted_at

    return min(workers, key=cost, default=None)
