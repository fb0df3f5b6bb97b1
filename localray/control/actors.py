"""The life of each actor: placed, constructed, named, restarted and ended.

PENDING ──▶ ALIVE ◀──▶ RESTARTING        and from any of them to DEAD
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import partial

import msgspec

from localray.control.blobs import Blobs
from localray.control.events import Events
from localray.control.recent import Recent, footprint
from localray.control.records import ENDED_KEPT, ClientRecord, Demand, Job, Lease, Worker
from localray.control.references import ReferenceTable
from localray.control.scheduler import Scheduler
from localray.control.workers import Workers
from localray.core.resources import CPU
from localray.protocol.messages import (
    ActorDown,
    ActorUp,
    BecomeActor,
    Move,
    NamedActor,
    Severity,
    Whereabouts,
)
from localray.protocol.specs import ActorSpec
from localray.protocol.values import Failure, Value, blob_to_read, contents
from localray.shipping import runtime_env

_EXIT_TIMEOUT = 30  # Seconds for destructors and exit hooks.

_UNKNOWN = Failure("ActorDiedError", "It might be dead or it's from a different cluster.")
_DEAD_BECAUSE = "The actor is dead because "

State = Enum("State", "PENDING ALIVE RESTARTING DEAD")


class Actor(Demand):
    is_actor = True

    def __init__(self, actors: Actors, spec: ActorSpec, owner: ClientRecord) -> None:
        super().__init__(owner, spec.needs, spec.depth, spec.class_name)
        self.spec = spec
        self.is_detached = spec.detached
        self.state = State.PENDING
        # The actor dies with its owner. A detached actor has none.
        self.owner: ClientRecord | Job | None = None
        self.inputs: dict[bytes, Value] = {}
        # The blobs that its constructor reads, and how many of them are being made again.
        self.blobs: set[bytes] = set()
        self.blobs_awaited = 0
        self.is_set_back = False  # Its worker is being killed before the constructor has begun.
        self.worker: Worker | None = None
        self.last_worker: Worker | None = None
        self.was_constructed = False
        self.retriable = spec.max_restarts != 0
        self.restarts = 0
        self.moves = 0  # Restarts that a drain has caused, which `max_restarts` does not count.
        self.is_moving = False  # Its worker has been told to.
        self.has_moved = False  # Until the next constructor returns, every call waits.
        self.failure: Failure | None = None  # Calls get this while the actor is dead or restarting.
        self.exit_reason = ""  # Once this is set, the actor is not restarted when its worker exits.
        self.unreachable = False  # No handle to the actor is left.
        self.watchers: dict[ClientRecord, None] = {}
        self._input_count = len(set(spec.inputs))
        self._actors = actors

    def on_worker_found(self, lease: Lease, worker: Worker) -> None:
        self.worker = self.last_worker = worker
        inputs = tuple(self.inputs[id] for id in self.spec.inputs)
        worker.order(BecomeActor(lease.id, self.spec, inputs, self.restarts + self.moves))

    def on_lost(self, worker: Worker, failure: Failure) -> None:
        self._actors.on_process_gone(self, failure)

    def on_refused(self, failure: Failure) -> None:
        self._actors.end(self, failure)

    def on_forfeited(self, failure: Failure) -> None:
        self._actors.start(self)  # The actor had not started, so no restart is spent.

    def on_evicted(self, because: str) -> None:
        failure = self.death_error(f"{because}.")
        if self.last_worker is None:
            failure = Failure("ActorPlacementGroupRemoved", f"The actor cannot start: {because}.")
        self._actors.end(self, failure, "INFO")

    def is_living(self) -> bool:
        return self.state is not State.DEAD

    def has_inputs(self) -> bool:
        return len(self.inputs) == self._input_count

    def can_restart(self) -> bool:
        return (
            not (self.exit_reason or self.unreachable) and self.restarts != self.spec.max_restarts
        )

    def status(self) -> ActorUp | ActorDown | None:
        """The message that tells a caller the actor's state, or None while it is pending."""
        if self.state is State.RESTARTING and not self.was_constructed:
            return None  # No call has reached it yet, so all can wait as for a first start.
        if self.failure:
            restarting = self.state is State.RESTARTING
            return ActorDown(self.spec.id, self.failure, restarting, restarting and self.has_moved)
        if self.state is State.ALIVE and self.worker:
            return ActorUp(self.spec.id, self.worker.id, self.worker.endpoint)
        return None

    def death_error(self, because: str) -> Failure:
        spec = self.spec
        facts = {
            "class_name": spec.class_name,
            "actor_id": spec.id.hex(),
            "name": spec.name,
            "pid": self.last_worker and self.last_worker.pid,
        }
        lines = "".join(f"\t{key}: {value}\n" for key, value in facts.items() if value)
        return Failure("ActorDiedError", f"{lines}{_DEAD_BECAUSE}{because}")


class Actors:
    def __init__(
        self,
        scheduler: Scheduler,
        workers: Workers,
        references: ReferenceTable,
        blobs: Blobs,
        events: Events,
    ) -> None:
        self._scheduler = scheduler
        self._blobs = blobs
        self._events = events
        self._workers = workers
        self._references = references
        # A dead actor stays in `_actors` while there are handles to it. It then moves to
        # `recently_dead`, so that the state API and late callers can still learn why it died.
        self._actors: dict[bytes, Actor] = {}
        self.recently_dead: Recent[bytes, Actor] = Recent(ENDED_KEPT)
        self._named: dict[tuple[str, str], Actor] = {}
        self._owned: dict[ClientRecord | Job, dict[Actor, None]] = {}
        self._watched: dict[ClientRecord, set[Actor]] = {}

    def create(self, creator: ClientRecord, spec: ActorSpec) -> NamedActor | None:
        if spec.name and (existing := self.find(spec.namespace, spec.name)):
            return existing
        actor = self._actors[spec.id] = Actor(self, spec, creator)
        actor.job.actors += 1
        if spec.name:
            self._named[spec.namespace, spec.name] = actor
        self._references.add(spec.id, creator, partial(self._on_unreachable, actor))
        # The class and the arguments must stay alive while the constructor may have to run.
        self._references.hold(actor, (*contents(spec.cls), *contents(spec.args), *spec.inputs))
        if spec.detached:
            packages = map(str.encode, runtime_env.shipped(spec.needs.env))
            self._references.hold((actor, "detached"), (spec.id, *packages))
        else:
            self._set_owner(actor, creator)
        for id in dict.fromkeys(spec.inputs):
            self._references.watch(id, partial(self._on_input, actor, id), actor)
        if not spec.inputs:
            self.start(actor)
        return None

    def start(self, actor: Actor) -> None:
        """Ask for the actor's resources once its constructor's arguments exist.

        If one of those is lost, the task that makes it again may need the very same resources.
        """
        actor.blobs_awaited += 1
        for value in (actor.spec.cls, actor.spec.args, *actor.inputs.values()):
            self._await_blob(actor, value)
        self._on_blob_found(actor, Whereabouts([]))

    def _await_blob(self, actor: Actor, value: Value | None) -> None:
        if (blob := blob_to_read(value)) and blob.id in self._blobs.all:
            actor.blobs.add(blob.id)
            actor.blobs_awaited += 1
            self._blobs.recover(blob.id, partial(self._on_blob_found, actor), actor)

    def _on_blob_found(self, actor: Actor, found: Whereabouts) -> None:
        if actor.is_living():
            self._await_blob(actor, found.replacement)  # That may have been lost in its turn.
            actor.blobs_awaited -= 1
            if not actor.blobs_awaited:
                self._scheduler.want(actor, 1)

    def on_blob_awaited(self, actor: Actor, blob: bytes) -> None:
        """The actor's worker waits for a lost blob. If its constructor needs that, start over."""
        lends_all = all(name == CPU for name, _ in actor.needs.resources)
        if (
            actor.worker
            and actor.state is not State.ALIVE
            and blob in actor.blobs
            and not lends_all
        ):
            actor.is_set_back = True
            self._workers.kill(actor.worker, "an argument of its constructor had to be made again")

    def find(self, namespace: str, name: str) -> NamedActor | None:
        actor = self._named.get((namespace, name))
        return NamedActor(actor.spec.id, actor.spec.interface) if actor else None

    def known(self) -> list[Actor]:
        return [*self.recently_dead.values(), *self._actors.values()]

    def names(self) -> list[tuple[str, str]]:
        return list(self._named)

    def watch(self, client: ClientRecord, id: bytes, wanted: bool) -> None:
        actor = self._actors.get(id)
        if actor and wanted:
            actor.watchers[client] = None
            self._watched.setdefault(client, set()).add(actor)
            if status := actor.status():
                client.send(status)
        elif actor:
            actor.watchers.pop(client, None)
            self._watched.get(client, set()).discard(actor)
        elif wanted:
            dead = self.recently_dead.get(id)
            client.send((dead and dead.status()) or ActorDown(id, _UNKNOWN, restarting=False))

    def forget_watcher(self, client: ClientRecord) -> None:
        for actor in self._watched.pop(client, ()):
            del actor.watchers[client]

    def kill(self, id: bytes, no_restart: bool, done: Callable[[], object]) -> None:
        actor = self._actors.get(id)
        if actor and (no_restart or not actor.can_restart()):
            self.end(actor, actor.death_error("it was killed by `ray.kill`."), "INFO")
        elif actor and not actor.worker and actor.is_living():
            actor.restarts += 1  # As in Ray, though there is no process to replace.
        if actor and actor.worker:
            self._workers.kill(actor.worker, "`ray.kill` was called")
            self._workers.when_dead(actor.worker.id, actor, lambda _: done())
        else:
            done()

    def on_constructed(self, actor: Actor, error: Failure | None) -> None:
        if actor.state is State.DEAD or actor.is_set_back:
            return
        if error:
            # The last handle releases the refs in the error. With no handle left, they would leak.
            if not actor.unreachable:
                self._references.hold(actor.spec.id, contents(error))
            self.end(actor, Failure("ActorDiedError", "", cause=error), gently=True)
            return
        actor.failure, actor.was_constructed, actor.has_moved = None, True, False
        self._set_state(actor, State.ALIVE)
        is_first = not (actor.restarts or actor.moves)
        self._record(actor, "INFO", "has started." if is_first else "has restarted.")
        if actor.unreachable:
            self._on_unreachable(actor)
        elif not actor.can_restart():
            self._references.release_all(actor)

    def on_exiting(self, actor: Actor) -> None:
        actor.exit_reason = "exit_actor() was called, or sys.exit(0)."
        self._free_name(actor)
        if actor.worker:
            self._workers.kill_after(_EXIT_TIMEOUT, actor.worker, "its exit took too long")

    def move(self, actor: Actor, patience: float) -> None:
        """Have an actor that is alive finish its calls and exit, to be restarted elsewhere."""
        if actor.worker and actor.worker.client:
            actor.is_moving = True
            actor.worker.client.send(Move(patience))

    def on_moved(self, actor: Actor) -> None:
        actor.has_moved = True
        if actor.worker:
            self._workers.kill_after(_EXIT_TIMEOUT, actor.worker, "its exit took too long")

    def on_process_gone(self, actor: Actor, failure: Failure) -> None:
        actor.worker = None
        if actor.state is State.DEAD:
            return
        if actor.is_set_back:  # No restart is spent.
            actor.is_set_back = False
            self.start(actor)
            return
        actor.has_moved &= actor.is_moving  # Otherwise it is the new worker that has died.
        actor.is_moving = False
        if not actor.can_restart():
            because = actor.exit_reason or f"its worker process has died. {failure.message}"
            is_memory = failure.kind == "OutOfMemoryError"
            error = failure if is_memory else actor.death_error(because)
            error = msgspec.structs.replace(error, facts=failure.facts)
            self.end(actor, error, "INFO" if actor.exit_reason else "ERROR")
            return
        if actor.has_moved or "preempted" in failure.facts:
            actor.moves += 1
        else:
            actor.restarts += 1
        why = "Its node is draining." if actor.has_moved else failure.message
        message = f"It is restarting. {why}"
        actor.failure = Failure("ActorUnavailableError", message, facts=failure.facts)
        self._set_state(actor, State.RESTARTING)
        self._record(actor, "INFO" if actor.has_moved else "WARNING", f"is restarting. {why}")
        if actor.needs.placement.overdraws == "on_restart":
            actor.needs = actor.needs.overdrawing()
        self.start(actor)

    def on_owner_gone(self, owner: ClientRecord | Job, heir: Job | None = None) -> None:
        for actor in list(self._owned.get(owner, ())):
            if heir:
                self._set_owner(actor, heir)
            else:
                severity: Severity = "WARNING" if actor.job.driver else "INFO"
                self.end(actor, actor.death_error("its owner has died."), severity)
        self._owned.pop(owner, None)

    def end(
        self, actor: Actor, failure: Failure, severity: Severity = "ERROR", *, gently: bool = False
    ) -> None:
        if actor.state is State.DEAD:
            return
        actor.failure = failure
        self._set_state(actor, State.DEAD)
        self._record(actor, severity, _describe_death(failure))
        self._free_name(actor)
        self._set_owner(actor, None)
        self._scheduler.withdraw(actor)
        for lease in [lease for lease in actor.leases if not lease.worker]:
            self._workers.cancel(lease)
        if actor.worker and gently:
            self._workers.retire(actor.worker)
            self._workers.kill_after(_EXIT_TIMEOUT, actor.worker, "its exit took too long")
        elif actor.worker:
            self._workers.kill(actor.worker, "its actor was ended")
        self._references.release_all(actor)
        self._references.release_all((actor, "detached"))
        # This is a copy, because an order that has the spec may not have been written yet.
        actor.spec = msgspec.structs.replace(actor.spec, cls=b"", args=b"", interface=b"")
        actor.inputs.clear()
        actor.blobs.clear()
        if actor.unreachable:
            self._record_death(actor)
        actor.job.actors -= 1
        actor.job.on_left(actor.job)

    def _on_input(self, actor: Actor, id: bytes, value: Value) -> None:
        if actor.state is State.PENDING:
            actor.inputs[id] = value
            if actor.has_inputs():
                self.start(actor)

    def _on_unreachable(self, actor: Actor) -> None:
        """The last handle is gone. Each call holds one until it is answered, so no call is lost."""
        actor.unreachable = True
        self._free_name(actor)
        if actor.state is State.DEAD:
            self._record_death(actor)
        elif actor.state is State.RESTARTING and actor.worker:
            return  # Ending it now would free the arguments of its running constructor.
        elif actor.state is not State.PENDING:  # As in Ray, a pending actor is still constructed.
            failure = actor.death_error("all references to the actor were removed.")
            self.end(actor, failure, "INFO", gently=True)

    def _record(self, actor: Actor, severity: Severity, what: str) -> None:
        self._events.of_actor(actor.spec, actor.job, actor.last_worker, severity, what)

    def _record_death(self, actor: Actor) -> None:
        if self._actors.pop(actor.spec.id, None):
            for watcher in actor.watchers:
                self._watched[watcher].remove(actor)
            actor.watchers.clear()
            size = footprint(
                actor.spec, actor.failure, actor.last_worker and actor.last_worker.verdict
            )
            self.recently_dead.add(actor.spec.id, actor, size, actor.job)

    def _set_state(self, actor: Actor, state: State) -> None:
        actor.state = state
        if not (status := actor.status()):
            return
        for watcher in actor.watchers:
            watcher.send(status)

    def _free_name(self, actor: Actor) -> None:
        key = (actor.spec.namespace, actor.spec.name)
        if self._named.get(key) is actor:
            del self._named[key]

    def _set_owner(self, actor: Actor, owner: ClientRecord | Job | None) -> None:
        if actor.owner:
            del self._owned[actor.owner][actor]
        actor.owner = owner
        if owner:
            self._owned.setdefault(owner, {})[actor] = None


def _describe_death(failure: Failure) -> str:
    if isinstance(cause := failure.cause, Failure) and not failure.message:
        return f"has died, because its constructor failed.\n{cause.message}"
    _, found, because = failure.message.partition(_DEAD_BECAUSE)
    return f"has died, because {because}" if found else f"has died. {failure.message}"
