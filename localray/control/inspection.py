"""Describes control's records as plain rows, for the state API and the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from localray.control.actors import Actor
from localray.control.records import ClientRecord, Job
from localray.core import labels, resources
from localray.core.clock import now
from localray.protocol.values import for_tools

if TYPE_CHECKING:
    from localray.control.control import Control

Row = dict[str, Any]


def rows(control: Control, kind: str) -> list[Row]:
    describe = {
        "actors": _actors,
        "environments": _environments,
        "holders": _holders,
        "jobs": _jobs,
        "objects": _objects,
        "pending": _pending,
        "processes": _processes,
        "workers": _workers,
    }.get(kind)
    return list(describe(control)) if describe else []


def _actors(control: Control) -> Iterator[Row]:
    for actor in control.actors.known():
        spec, worker = actor.spec, actor.last_worker
        state = actor.state.name
        death = actor.failure if state == "DEAD" else None
        if state == "PENDING":
            state = "PENDING_CREATION" if actor.has_inputs() else "DEPENDENCIES_UNREADY"
        yield {
            "actor_id": spec.id.hex(),
            "class_name": spec.class_name,
            "state": state,
            "job_id": actor.job.id.hex(),
            "name": spec.name,
            "ray_namespace": spec.namespace,
            "node_id": worker and worker.node.id.hex(),
            "worker_id": worker and worker.id.hex(),
            "pid": worker.pid if worker else 0,
            "is_detached": spec.detached,
            "is_concurrent": spec.is_async or sum(spec.concurrency.values()) > 1,
            "num_restarts": actor.restarts + actor.moves,
            "num_restarts_due_to_node_preemption": actor.moves,
            "was_constructed": actor.was_constructed,
            "required_resources": resources.to_floats(spec.needs.resources),
            "placement_group_id": spec.needs.placement.group.hex() or None,
            "serialized_runtime_env": actor.job.mask_env(spec.needs.env),
            "death_cause": for_tools(death, actor.job.masker) if death else None,
        }


def _environments(control: Control) -> Iterator[Row]:
    workers: Counter[tuple[str, str]] = Counter()
    for pool in control.workers.pools():
        workers[pool.node.id.hex(), pool.kind.job.mask_env(pool.kind.env)] += len(pool.started)
    for (node, env), count in workers.items():
        if count:
            yield {"node_id": node, "serialized_runtime_env": env, "ref_cnt": count}


def _jobs(control: Control) -> Iterator[Row]:
    for job in control.jobs.values():
        yield {
            "job_id": job.id.hex(),
            "is_running": job.driver is not None,
            "driver_id": job.driver_id.hex(),
            "node_id": job.node.id.hex(),
            "ip": job.spec.ip,
            "pid": job.spec.pid,
            "entrypoint": job.mask(job.spec.entrypoint),  # The shell may have put a secret in it.
            "namespace": job.spec.namespace,
            "runtime_env": job.mask_env(job.spec.env),
            "submission": job.spec.submission,
            "status": "RUNNING" if job.driver else "STOPPED" if job.was_stopped else "SUCCEEDED",
            "start_time": int(job.started * 1000),
            "end_time": int(job.ended * 1000),
        }


def _objects(control: Control) -> Iterator[Row]:
    for id, blob in control.blobs.all.items():
        yield {
            "object_id": (blob.object or id).hex(),
            "object_size": blob.size,
            "node_ids": [node.id.hex() for node in blob.nodes],
            "ip": blob.nodes[0].info.ip if blob.nodes else "",
            "call_site": blob.site,
            "holder_ids": [client.id.hex() for client in control.references.clients_holding(id)],
        }


def _holders(control: Control) -> Iterator[Row]:
    for id, row in zip(control.blobs.all, _objects(control), strict=True):
        own = (id, control.blobs.all[id].object)
        yield row | {"blob_id": id.hex(), "holds": list(_holds(control, id, own))}


def _holds(control: Control, blob: bytes, own: tuple[bytes, bytes]) -> Iterator[Row]:
    """List the holders of a blob, whether direct or through the objects that contain it."""
    ids, seen = [blob], {blob}
    for held in ids:  # The loop appends each containing object, and so visits that too.
        how = {"held": held.hex(), "inside": None if held in own else held.hex()}
        for holder in control.references.holders(held):
            match holder:
                case bytes() if holder not in seen:
                    seen.add(holder)
                    ids.append(holder)
                case ClientRecord():
                    yield how | {"kind": "ref", "holder": holder.id.hex()}
                case Job():
                    yield how | {"kind": "job", "holder": holder.id.hex()}
                case Actor():
                    yield how | {"kind": "constructor", "holder": holder.name}
                case (ClientRecord() as caller, _):
                    yield how | {"kind": "result", "holder": caller.id.hex()}


def _processes(control: Control) -> Iterator[Row]:
    has_hosts = len({node.info.ip for node in control.nodes.all.values()}) > 1
    for client in control.clients.values():
        worker = control.workers.all.get(client.id)
        demand = worker.lease.demand if worker and worker.lease else None
        yield {
            "worker_id": client.id.hex(),
            "job_id": client.job.id.hex(),
            "node_id": client.node.id.hex(),
            # A pid is ambiguous only across hosts. A driver may not be on its node's host.
            "ip": worker.node.info.ip if worker and has_hosts else None,
            "pid": worker.pid if worker else client.job.spec.pid,
            "is_driver": worker is None,
            "actor": demand.name if demand and demand.is_actor else None,
        }


def _workers(control: Control) -> Iterator[Row]:
    for worker in (*control.workers.dead.values(), *control.workers.all.values()):
        yield {
            "worker_id": worker.id.hex(),
            "job_id": worker.job.id.hex(),
            "node_id": worker.node.id.hex(),
            "pid": worker.pid,
            "ip": worker.node.info.ip,
            "is_alive": worker.verdict is None,
            "leased_seconds": worker.lease and now() - worker.lease.granted_at,
            "exit_detail": worker.verdict and worker.verdict.failure.message,
        }


def _pending(control: Control) -> Iterator[Row]:
    for queue in control.scheduler.waiting():
        reason = control.stalls.reason(queue) or "running tasks hold those resources."
        for demand in queue.demands:
            yield {
                "kind": "actor" if demand.is_actor else "task",
                "name": demand.name,
                "job_id": demand.job.id.hex(),
                "resources": resources.to_floats(queue.resources),
                "labels": labels.describe(queue.needs.placement.labels),
                "placement": demand.needs.placement,
                "reason": reason,
            }
    for group in control.groups.pending():
        yield {
            "kind": "placement group",
            "name": group.spec.name or group.spec.id.hex(),
            "job_id": group.job.id.hex(),
            "resources": [resources.to_floats(bundle) for bundle in group.spec.bundles],
            "labels": "",
            "reason": control.groups.explain(group),
        }
