"""Real failures, on demand. Each call returns once the cluster knows. Nodes have their own."""

from __future__ import annotations

import math
import os
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from localray.actor import ActorHandle
from localray.client import portability
from localray.client.client import Client
from localray.client.owners import client_of
from localray.client.refs import ObjectRef
from localray.cluster.admin import Admin
from localray.core.text import byte_size
from localray.driver.access import running
from localray.protocol import messages as m
from localray.protocol.values import INLINE_LIMIT, Value, blob_of
from localray.testing.conditions import living_workers, wait_until_running
from localray.testing.waiting import PATIENCE, wait_until
from localray.transport import processes

# The names are public and stay, whatever becomes of the protocol.
_KINDS: dict[str, type[m.Message]] = {
    "actor_creation": m.CreateActor,
    "heartbeat": m.Heartbeat,
    "object_transfer": m.Locate,
    "placement_group_creation": m.CreateGroup,
    "task_scheduling": m.WantLeases,
}
_FROZEN = 2  # Seconds after which a silent node is no longer waited for.


def kill_worker(target: ObjectRef[Any] | ActorHandle[Any], timeout: float = PATIENCE) -> None:
    """SIGKILL the process that runs a call or an actor, as soon as there is one."""
    portability.note("testing.kill_worker")
    worker = wait_until_running(target, timeout)
    if worker.pid == os.getpid():
        raise ValueError("kill_worker() would end this process. Turn local_mode off for this test.")
    processes.kill(worker.pid)
    # Control answers on the connection that brings news of the death, so that news comes first.
    what = f"the cluster knows that process {worker.pid} has died"
    wait_until(lambda: worker.worker_id not in living_workers(), what, timeout)


def lose_object(ref: ObjectRef[Any], timeout: float = PATIENCE) -> None:
    """Delete every stored copy of an object, as soon as it exists."""
    portability.note("testing.lose_object")
    if not isinstance(ref, ObjectRef):
        raise TypeError(f"lose_object() takes an ObjectRef, not {ref!r}.")
    entry = ref._entry
    client = client_of(entry)

    def exists() -> bool:
        client.waiting.wait([entry], 1, timeout=0)  # Fetches it, if the ref is borrowed.
        return entry.value is not None

    wait_until(exists, f"{ref!r} is ready", timeout)
    if not (blob := _stored_blob(client, entry.value)):
        raise ValueError(
            f"{ref!r} is in no object store, so it cannot be lost: it is an error, or smaller "
            f"than {byte_size(INLINE_LIMIT)}. Use a larger value."
        )
    # A flush goes to each daemon and back. The first brings control the news of fresh copies, and
    # the second follows the deletion, so a later read cannot overtake that. They name no job,
    # because a node that has run none of the job's workers may have a copy too.
    client.control.ask_briefly(m.FlushOutput(b""), _FROZEN)
    client.control.ask(m.LoseBlob(blob))
    client.control.ask_briefly(m.FlushOutput(b""), _FROZEN)


def delay_messages(kind: str, seconds: float) -> AbstractContextManager[object]:
    """Hold back each message of a kind, from now on. As a context manager, until its end."""
    portability.note("testing.delay_messages")
    if kind not in _KINDS:
        raise ValueError(f"There is no kind of message {kind!r}. Use one of: {', '.join(_KINDS)}.")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ValueError(f"seconds must be a finite number, 0 or more, but got {seconds!r}.")
    address = running().context.address

    def set_delay(seconds: float) -> None:
        with Admin(address) as admin:  # The driver's own connection may be held up.
            admin.ask(m.SetDelay(_KINDS[kind].__name__, seconds))

    set_delay(float(seconds))
    undo = ExitStack()
    undo.callback(set_delay, 0.0)
    return undo


def _stored_blob(client: Client, value: Value | None) -> bytes | None:
    """An object that was lost before lives on in a replacement, which may have its own."""
    while blob := blob_of(value):
        found = client.control.ask(m.Recover(blob.id))
        if found.nodes:
            return blob.id
        value = found.replacement
    return None
