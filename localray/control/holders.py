"""Names those who will still hold a resource when every running task has finished."""

from collections import Counter
from collections.abc import Iterator, Set

from localray.control.records import ResourcePool
from localray.protocol.specs import JOB_SERVER

_MOST_NAMED = 5


def lasting(resource_pool: ResourcePool, names: Set[str]) -> Iterator[str]:
    """The actors, blocked tasks and bundles that hold any of the named resources."""
    for lease in resource_pool.leases:
        if (lease.demand.is_actor or lease.blocked) and names & dict(lease.held).keys():
            yield f"{'actor' if lease.demand.is_actor else 'blocked task'} {lease.demand.name}"
    for bundle in () if resource_pool.is_bundle else resource_pool.node.bundles:
        if names & bundle.ledger.total.keys():
            yield _holder_of(bundle)


def describe(holders: Counter[str]) -> str:
    return ", ".join(f"{count} x {holder}" for holder, count in holders.most_common(_MOST_NAMED))


def _holder_of(bundle: ResourcePool) -> str:
    """The job server books an entrypoint's resources through a group, which no user has made."""
    is_for_job = any(lease.demand.job.spec.namespace == JOB_SERVER for lease in bundle.leases)
    return "entrypoint of a submitted job" if is_for_job else "placement group bundle"
