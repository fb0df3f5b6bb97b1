"""What a test waits for, where it would otherwise sleep and hope."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from localray.actor import ActorHandle
from localray.client.refs import ObjectRef, client_of
from localray.cluster_utils import Node
from localray.core.clock import now
from localray.driver.session import running
from localray.rpc import messages as m
from localray.rpc.specs import TaskRecord

T = TypeVar("T")

PATIENCE = 30.0  # Seconds. Only a failing test waits this long.
_INTERVAL = 0.005
_OPEN, _ARRIVAL = b"open", b"arrival:"


class Worker(NamedTuple):
    """The process that runs a call or an actor."""

    pid: int
    worker_id: str
    node_id: str


def wait_until(condition: Callable[[], T | None], what: str = "", timeout: float = PATIENCE) -> T:
    """Return the first true value of `condition()`. `what` says it in words, for the error."""
    if not callable(condition):
        raise TypeError(f"wait_until() takes a function, but got {condition!r}. Add `lambda:`.")
    deadline = now() + timeout
    while not (value := condition()):
        if now() >= deadline:
            what = what or f"{getattr(condition, '__name__', condition)}() is true"
            raise TimeoutError(f"Waited {timeout:g} seconds in vain until {what}.")
        time.sleep(_INTERVAL)
    return value


def wait_until_running(
    target: ObjectRef[Any] | ActorHandle[Any], timeout: float = PATIENCE
) -> Worker:
    """Wait until a living worker has the call behind a ref, or has constructed an actor."""
    if not isinstance(target, ObjectRef | ActorHandle):
        raise TypeError(f"Expected the ObjectRef of a call, or an actor handle, not {target!r}.")

    def find() -> Worker | None:
        id = _worker_of_call(target) if isinstance(target, ObjectRef) else _worker_of_actor(target)
        return living_workers().get(id) if id else None

    return wait_until(find, f"{target!r} is running", timeout)


def wait_until_dead(target: ActorHandle[Any] | Node, timeout: float = 2 * PATIENCE) -> None:
    """Wait until the cluster has given up an actor for good, or has declared a node dead."""
    if not isinstance(target, ActorHandle | Node):
        raise TypeError(f"Expected an actor handle or a Node, not {target!r}.")

    def is_dead() -> bool:
        if isinstance(target, ActorHandle):
            return bool(_describe(target)["state"] == "DEAD")
        nodes = (status.info for status in running().ask(m.ListNodes()))
        return any(info.death for info in nodes if info.id.hex() == target.node_id)

    wait_until(is_dead, f"{target!r} is dead", timeout)


class Gate:
    """Holds tasks at a chosen line until the test opens it. Pass it to them as an argument.

    Control keeps its state, so it takes no resources and survives the death of any node.
    """

    def __init__(self) -> None:
        self._space = b"gate:" + os.urandom(16)

    def pass_through(self) -> None:
        """Arrive, then stay until the gate is open."""
        running().ask(m.KeyValuePut(self._space, _ARRIVAL + os.urandom(16), b"", True))
        wait_until(lambda: self._keys(_OPEN), timeout=math.inf)

    def wait_for_arrivals(self, count: int = 1, timeout: float = PATIENCE) -> None:
        """Wait until `pass_through` has been called this often in all. Each retry counts."""
        what = f"the gate has had {count} arrival(s)"
        wait_until(lambda: len(self._keys(_ARRIVAL)) >= count, what, timeout)

    def open(self) -> None:
        """Let all through, now and later."""
        running().ask(m.KeyValuePut(self._space, _OPEN, b"", True))

    def _keys(self, prefix: bytes) -> list[bytes]:
        return running().ask(m.KeyValueList(self._space, prefix))


def living_workers() -> dict[str, Worker]:
    return {
        row["worker_id"]: Worker(row["pid"], row["worker_id"], row["node_id"])
        for row in running().ask(m.Inspect("workers"))
        if row["is_alive"] and row["pid"]  # The pid is 0 until the node has reported it.
    }


def _worker_of_call(ref: ObjectRef[Any]) -> str | None:
    client, id = client_of(ref._entry), ref.task_id().binary()
    if ref._entry.borrowed:
        batches = client.ask(m.ListTasks())
    else:  # No need to poll the other processes, of which some may be frozen.
        batches = [client.block(lambda finish: finish(client.history.unfinished()))]
    for batch in batches:
        for record in msgspec.msgpack.decode(batch, type=list[TaskRecord]):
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
    rows, id = client_of(actor._target.entry).ask(m.Inspect("actors")), actor._actor_id.hex()
    return next((row for row in rows if row["actor_id"] == id), {"state": "UNREGISTERED"})
