"""Describes who waits for resources and who has them, so that a tool can explain a wait."""

from __future__ import annotations

from collections.abc import Iterator

from localray.control.actors import Actor
from localray.control.control import Control
from localray.control.queues import Queue
from localray.control.records import Demand, ResourcePool
from localray.core.resources import GPU, Amounts
from localray.protocol.messages import ActorFacts, Allocation, Holder, Shortage


def describe(control: Control) -> Allocation:
    shortages = [
        each for queue in control.scheduler.waiting() for each in _shortages(control, queue)
    ]
    shortages += [
        _shortage(lease.demand, f"none could be started so far. {pool.last_failure}", True, [])
        for pool in control.workers.pools()
        if pool.failures
        for lease in pool.waiting
    ]
    return Allocation(
        shortages,
        [_facts(actor) for actor in control.actors.known() if actor.is_living()],
        [(group.spec.id, control.groups.explain(group)) for group in control.groups.pending()],
    )


def _shortages(control: Control, queue: Queue) -> Iterator[Shortage]:
    resource_pools = control.scheduler.placer.allowed(queue.needs)
    reason = control.stalls.reason(queue)
    holders = [
        holder
        for resource_pool in resource_pools
        for holder in _holders(resource_pool, queue.resources)
    ]
    for demand in queue.demands:
        yield _shortage(demand, reason, bool(resource_pools), holders)


def _shortage(demand: Demand, reason: str, is_feasible: bool, holders: list[Holder]) -> Shortage:
    return Shortage(
        client=demand.asker.id,
        task_queue=getattr(demand, "id", 0),
        actor=demand.spec.id if isinstance(demand, Actor) else b"",
        resources=demand.needs.resources,
        group=demand.needs.placement.group,
        reason=reason,
        is_feasible=is_feasible,
        holders=holders,
    )


def _holders(resource_pool: ResourcePool, wanted: Amounts) -> Iterator[Holder]:
    short = {
        name for name, amount in wanted if resource_pool.ledger.available.get(name, 0) < amount
    }
    if not (short or resource_pool.ledger.fits(wanted)):
        short = {GPU}  # Enough GPU is free in total, but it is spread over several devices.
    holdings = [
        (
            f"the actor {lease.demand.name}" if lease.demand.is_actor else "",
            lease.worker.id if lease.worker else b"",
            lease.held,
        )
        for lease in resource_pool.leases
    ]
    for bundle in () if resource_pool.is_bundle else resource_pool.node.bundles:
        holdings.append(("a placement group", b"", tuple(bundle.ledger.total.items())))
    for name, worker, held in holdings:
        if in_the_way := tuple(item for item in held if item[0] in short):
            yield Holder(name, worker, in_the_way)


def _facts(actor: Actor) -> ActorFacts:
    spec = actor.spec
    return ActorFacts(
        id=spec.id,
        name=spec.class_name,
        state=actor.state.name,
        worker=actor.worker.id if actor.worker else b"",
        missing=[id for id in spec.inputs if id not in actor.inputs],
        is_async=spec.is_async,
        concurrency=spec.concurrency,
    )
