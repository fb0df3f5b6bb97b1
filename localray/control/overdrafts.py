"""Finds a place for work that must not wait for CPUs which actors and placement groups hold.

Those holders may be waiting for that very work, as when it makes their lost input again. So it
books CPUs that are not free, and the pool's count is negative for as long as it runs. Every other
resource must still be free.
"""

from localray.control.placement import Placer
from localray.control.records import ResourcePool
from localray.core.resources import CPU
from localray.protocol.specs import Needs


def pool_to_overdraw(placer: Placer, needs: Needs, is_actor: bool) -> ResourcePool | None:
    """None if the end of running tasks would make room, or if CPUs are not all that is missing."""
    if not is_actor and placer.has_room_after_tasks(needs):
        return None  # This is the usual case, and it looks at no node.
    allowed = placer.allowed(needs)
    if any(pool.ledger.would_fit_after_tasks(needs.resources) for pool in allowed):
        return None
    others = tuple(item for item in needs.resources if item[0] != CPU)
    usable = [
        pool
        for pool in (allowed if others != needs.resources else ())
        if pool.ledger.fits(others)
        and not pool.node.is_short_of_memory
        and (is_actor or _cpus_of_tasks(pool) < pool.ledger.total[CPU])
    ]
    return min(
        usable,
        key=lambda pool: (pool.node.id != needs.placement.node, pool.ledger.load()),
        default=None,
    )


def _cpus_of_tasks(pool: ResourcePool) -> int:
    """They are kept near the pool's size, or each lost object would get a process of its own."""
    return pool.ledger.room(CPU, "tasks") - pool.ledger.room(CPU, "nothing")
