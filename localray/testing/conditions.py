"""States of the runtime that a test can wait for."""

from __future__ import annotations

from typing import Any, NamedTuple

from localray.actor import ActorHandle
from localray.client import portability
from localray.client.owners import client_of
from localray.client.refs import ObjectRef
from localray.cluster_utils import Node
from localray.driver.access import running
from localray.protocol import history
from localray.protocol import messages as m
from localray.testing.waiting import PATIENCE, wait_until


class Worker(NamedTuple):
    """The process that runs a call or an actor."""

    pid: int
    worker_id: str
    node_id: str


def wait_until_running(
    target: ObjectRef[Any] | ActorHandle[Any], timeout: float = PATIENCE
) -> Worker:
    """Wait until a living worker has the call behind a ref, or has constructed an actor."""
    portability.note("testing.wait_until_running")
    if not isinstance(target, ObjectRef | ActorHandle):
        raise TypeError(f"Expected the ObjectRef of a call, or an actor handle, not {target!r}.")

    def find() -> Worker | None:
        id = _worker_of_call(target) if isinstance(target, ObjectRef) else _worker_of_actor(target)
        return living_workers().get(id) if id else None

    return wait_until(find, f"{target!r} is running", timeout)


def wait_until_dead(target: ActorHandle[Any] | Node, timeout: float = 2 * PATIENCE) -> None:
    """Wait until the cluster has given up an actor for good, or has declared a node dead."""
    portability.note("testing.wait_until_dead")
    if not isinstance(target, ActorHandle | Node):
        raise TypeError(f"Expected an actor handle or a Node, not {target!r}.")

    def is_dead() -> bool:
        if isinstance(target, ActorHandle):
            return bool(_describe(target)["state"] == "DEAD")
        nodes = (status.info for status in running().control.ask(m.ListNodes()))
        return any(info.death for info in nodes if info.id.hex() == target.node_id)

    wait_until(is_dead, f"{target!r} is dead", timeout)


def living_workers() -> dict[str, Worker]:
    return {
        row["worker_id"]: Worker(row["pid"], row["worker_id"], row["node_id"])
        for row in running().control.ask(m.Inspect("workers"))
        if row["is_alive"] and row["pid"]  # The pid is 0 until the node has reported it.
    }


def _worker_of_call(ref: ObjectRef[Any]) -> str | None:
    client, id = client_of(ref._entry), ref.task_id().binary()
    if ref._entry.borrowed:
        batches = client.control.ask(m.ListTasks())
    else:  # No need to poll the other processes, of which some may be frozen.
        batches = [
            client.control.block(
                lambda finish: finish(client.history.describe(client.tasks.unfinished.values()))
            )
        ]
    for records in history.unpack(batches):
        for record in records:
            if record.id == id and not record.ended:
                return record.worker.hex() if record.state == "RUNNING" else None
    raise ValueError(
        f"{ref!r} has no unfinished call behind it. To keep a task running until the test is "
        "ready, hold it at a Gate."
    )


def _worker_of_actor(actor: ActorHandle[Any]) -> str | None:
    row = _describe(actor)
    if row["state"] == "DEAD":
        raise ValueError(f"{actor!r} is dead, and will not be restarted.")
    return row["worker_id"] if row["state"] == "ALIVE" else None


def _describe(actor: ActorHandle[Any]) -> dict[str, Any]:
    rows, id = (
        client_of(actor._target.entry).control.ask(m.Inspect("actors")),
        actor._actor_id.hex(),
    )
    return next((row for row in rows if row["actor_id"] == id), {"state": "UNREGISTERED"})
