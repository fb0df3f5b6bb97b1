"""Describes who waits for resources and who has them, so that a tool can explain a wait."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from localray.cluster.control.actors import Actor
from localray.cluster.control.records import Site
from localray.cluster.control.scheduler import Queue
from localray.core.resources import GPU, Amounts
from localray.rpc.messages import ActorFacts, Allocation, Holder, Shortage

if TYPE_CHECKING:
    from localray.cluster.control.control import Control


def describe(control: Control) -> Allocation:
    return Allocation(
        [each for queue in control.scheduler.waiting() for each in _shortages(control, queue)],
        [_facts(actor) for actor in control.actors.known() if actor.is_living()],
        [(group.spec.id, control.groups.explain(group)) for group in control.groups.pending()],
    )


def _shortages(control: Control, queue: Queue) -> Iterator[Shortage]:
    sites, reason = control.scheduler.placer.allowed(queue.needs), control.stalls.reason(queue)
    holders = [holder for site in sites for holder in _holders(site, queue.resources)]
    for demand in queue.demands:
        yield Shortage(
            client=demand.asker.id,
            lane=getattr(demand, "id", 0),
            actor=demand.spec.id if isinstance(demand, Actor) else b"",
            resources=queue.resources,
            group=queue.needs.placement.group,
            reason=reason,
            is_feasible=bool(sites),
            holders=holders,
        )


def _holders(site: Site, wanted: Amounts) -> Iterator[Holder]:
    short = {name for name, amount in wanted if site.ledger.available.get(name, 0) < amount}
    if not (short or site.ledger.fits(wanted)):
        short = {GPU}  # Only fractions of several are left.
    holdings = [
        (
            f"the actor {lease.demand.name}" if lease.demand.is_actor else "",
            lease.worker.id if lease.worker else b"",
            lease.held,
        )
        for lease in site.leases
    ]
    for bundle in site.node.bundles if site is site.node.site else ():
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
