"""What must hold after every step, and at rest."""

from collections import Counter
from contextlib import contextmanager
from functools import wraps
from inspect import iscoroutinefunction

from localray import exceptions as ex
from localray.client.objects.table import ObjectTable
from localray.core.resources import CPU, GPU, UNIT, amount_of
from localray.protocol.values import Failure, blob_of, contents
from tests.simulation import seams
from tests.simulation.parties import RESOURCES, Node, Worker

CANCELLED = (ex.TaskCancelledError,)
CRASHES = (ex.NodeDiedError, ex.WorkerCrashedError)  # Enough retries get past these.
LOSSES = (
    *CANCELLED,
    ex.ActorPlacementGroupRemoved,
    ex.ActorUnschedulableError,
    ex.ObjectReconstructionFailedError,
    ex.OutOfMemoryError,
    ex.OwnerDiedError,
    ex.RayActorError,
    ex.RuntimeEnvSetupError,
    ex.TaskPlacementGroupRemoved,
    ex.TaskUnschedulableError,
    *CRASHES,
)
_SIGNS_OF_A_DRAIN = ("which is draining", "is dead or unknown", "its owner has died")


class Planned(Exception):
    """What a task raises on purpose."""


class Flaky(Planned):
    """What a call raises in order to be retried. Its argument is the call's tag."""


def watched(function):
    """For user code, whose failed assertion the runtime would take for the task's own error."""

    @wraps(function)
    def run(*args):
        with _watching():
            return function(*args)

    @wraps(function)
    async def run_async(*args):
        with _watching():
            return await function(*args)

    return run_async if iscoroutinefunction(function) else run


@contextmanager
def _watching():
    try:
        yield
    except Planned:
        raise
    except Exception as error:
        seams.kernel.process.fail(error)
        raise


class _OnceOnly(ObjectTable):
    def resolve(self, entry, value):
        assert entry.value is None, f"{entry.id.hex()} is resolved twice"
        super().resolve(entry, value)


class Checks:
    def __init__(self, world):
        self.programs = {}  # Those that are under way. What they hold is live.
        self.failures = []
        self.upsets = 0  # How often something has happened that may cost an attempt or an answer.
        self.flaky = {}  # The calls that may ask for a retry, and how often each has.
        self._world = world
        self._cancelled = set()  # The calls that a program has seen cancelled.
        self._lives = {}  # The latest process of each actor.
        self._control = world.head.control
        self._references = self._control.references
        self._excused = (Planned,)  # The errors that something has given cause for.
        self._shortages = set()  # An error that has one of these phrases is excused too.
        self._retries = [0]  # By tag.
        self._runs = Counter()
        self._leases = {}  # Of each worker, as it sees it.
        self._recorded, self._freed = set(), set()
        self._orphaned = set()
        self._drains = 0
        self._written = {}  # The node of each blob that went to a slab, unless a program lost it.
        self._forget, self._references.forget = self._references.forget, self._on_client_gone

    # What programs report

    def excuse(self, errors):
        self._excused += errors
        self.upsets += errors != CANCELLED

    def on_drain(self):
        """A moving actor takes those that it owns with it, and the node's end spends no retry."""
        self._drains += 1

    def excuse_shortage(self, sign):
        """An error that it causes must name it."""
        self._shortages.add(sign)
        self.upsets += 1

    @property
    def _is_calm(self):
        return not self.upsets

    def new_tag(self, retries):
        self._retries.append(retries)
        return len(self._retries) - 1

    def on_run(self, tag):
        self._runs[tag] += 1
        runs, retries = self._runs[tag], self._retries[tag]
        free = self._drains if retries else 0
        assert runs <= retries + free + 1 or retries < 0, f"{tag} has run {runs} times"
        if self._is_calm:
            assert runs <= self.flaky.get(tag, 0) + 1, f"{tag} has run {runs} times"
            assert tag not in self._cancelled, f"{tag} runs, though it was reported cancelled"

    def on_call(self, tag, previous):
        self.on_run(tag)
        if self._is_calm and self._runs[tag] == 1:
            assert tag > previous, f"call {tag} came after call {previous}"

    def on_read(self, tag, entry):
        if type(entry.value) is Failure and entry.value.kind == "TaskCancelledError":
            self._cancelled.add(tag)

    def on_constructed(self, process):
        context = process.client.context
        latest = self._lives.setdefault(context.actor.id, process)
        if context.restarts > latest.client.context.restarts:
            self._lives[context.actor.id] = process

    def check_only_life(self, process):
        """A node that is cut off must end before its actors start elsewhere, unless it is frozen.

        A worker outlives its daemon by a moment.
        """
        if process.node.alive and not process.node.frozen_until:
            latest = self._lives[process.client.context.actor.id]
            assert latest is process, f"an actor runs in {process.name} and in {latest.name}"

    def on_written(self, note):
        self._written[note.id] = self._world.kernel.process.client.context.node.id

    def on_lost(self, blob):
        self.excuse(LOSSES)
        self._written.pop(blob.id, None)

    def check_stored(self, process, entry):
        """A rebuild would hide from the program that a store has dropped what it holds."""
        blob = blob_of(entry.value)
        if not (blob and blob.id in self._written and process.alive):
            return
        if blob.id in self._orphaned or not self._is_wanted(process.client):
            return
        for node in self._world.nodes:
            if node.id == self._written[blob.id] and node.alive and self._world.head.alive:
                kept = node.storage.store._blobs.get(blob.id)
                is_unread = any(blob.id in data for data in node.storage._notes._pipe._fd.writes)
                assert is_unread or (kept and not kept.freed), (
                    f"{node.name} has dropped a held blob"
                )

    def on_error(self, error):
        cause = error
        while isinstance(cause, ex.RayTaskError):
            cause = cause.cause
        if isinstance(cause, ex.ActorDiedError) and "could not be computed" in str(cause):
            return  # Its constructor was given a task that failed.
        if type(cause) is Flaky and self._is_calm and CANCELLED[0] not in self._excused:
            (tag,) = cause.args
            assert self._runs[tag] == self._retries[tag] + 1, f"{tag} had retries left"
        if any(sign in f"{type(cause).__name__}: {error}" for sign in self._shortages):
            return
        if self._drains and any(sign in str(error) for sign in _SIGNS_OF_A_DRAIN):
            return
        assert not (self._world.always_retries and isinstance(cause, CRASHES)), "it was not retried"
        if isinstance(cause, ex.LocalRayletDiedError):
            assert self._has_stranded_driver(), f"nothing gave cause for {error!r}"
            return
        is_lost = type(cause) is ex.ObjectLostError and self._orphaned
        assert is_lost or isinstance(cause, self._excused), f"nothing gave cause for {error!r}"

    def _has_stranded_driver(self):
        living = {node.id for node in self._world.nodes if node.alive} & self._control.living.keys()
        return any(driver.client.context.node.id not in living for driver in self._world.drivers)

    # After every step

    def after_step(self, process):
        if self.failures:
            raise self.failures[0]
        if process is self._world.head:
            self._control.check_invariants()
            self._check_frees()
        elif type(process) is Node:
            if process.storage:
                process.storage.store.check_invariants()
        elif process and (client := process.client):
            if type(client.objects) is ObjectTable:
                client.objects.__class__ = _OnceOnly
            if client.context.lease != self._leases.get(process, 0):
                self._leases[process] = client.context.lease
                self._check_use(process.node)

    def _check_use(self, node):
        """By the workers' own account. One that has waited may run beside whom it lent to."""
        cpus, gpus = 0, Counter()
        for worker in node.workers.values():
            if worker.alive and worker.client and (context := worker.client.context).lease:
                cpus += 0 if context.has_blocked else amount_of(CPU, context.needs.resources)
                for gpu in context.gpus:
                    gpus[gpu] += min(UNIT, amount_of(GPU, context.needs.resources))
        assert cpus <= RESOURCES[CPU] * UNIT, f"{node.name} is over-booked: {cpus / UNIT} CPUs"
        assert max(gpus.values(), default=0) <= UNIT, f"{node.name} is over-booked: GPUs {gpus}"

    def _check_frees(self):
        records = self._references._records.keys()
        if records != self._recorded:
            freed, self._recorded = self._recorded - records, set(records)
            self._freed |= freed - self._orphaned
            self._freed -= records  # Whoever has a copy of a small object may publish it again.
            for program in self.programs if freed else ():
                self.check_held(program)

    def check_held(self, program):
        client = program.process.client
        if not (self._freed and program.process.alive and self._is_wanted(client)):
            return
        entries = [claim.ref._entry for claim in program.claims]
        entries += [actor._target.entry for actor in program.actors]
        for entry in entries:
            has_own_value = not entry.borrowed and entry.value and not contents(entry.value)
            ids = () if has_own_value else (entry.id, *contents(entry.value))
            for id in self._freed.intersection(ids):
                raise AssertionError(f"{id.hex()} is freed, but {program.process.name} holds it")

    def _is_wanted(self, client):
        worker = self._control.workers.all.get(client.context.id)
        return client.context.id in self._control.clients and not (worker and worker.kill_reason)

    def _on_client_gone(self, client):
        """What it passed on is safe only once the callee holds it, so its death may lose that."""
        workers = (p for p in self._world.kernel.processes if type(p) is Worker)
        if not any(worker.has_retired for worker in workers if worker.id == client.id):
            holdings = self._references._holdings
            ids = list(holdings.get(client, ()))
            for id in ids:
                ids += [inner for inner in holdings.get(id, ()) if inner not in ids]
            self._orphaned.update(ids)
        self._forget(client)

    # At rest

    def leftovers(self):
        """What remains, though no program holds anything."""
        control, kernel = self._control, self._world.kernel
        yield from (f"the record {id.hex()}" for id in self._references._records)
        yield from ("a value on control's disk" for _ in self._world.head.scratch_file.pieces)
        yield from (f"the blob {id.hex()}" for id in control.blobs.all)
        yield from (f"a demand for {queue.needs}" for queue in control.scheduler.waiting())
        yield from ("an actor" for actor in control.actors.known() if actor.is_living())
        yield from ("an escrow" for escrows in self._references._escrows.values() if escrows)
        yield from ("a placement group" for _ in control.scheduler.placer.groups)
        drivers = [
            client.node for client in control.clients.values() if client.job.driver is client.peer
        ]
        for node in control.living.values():
            if node.drain and node not in drivers and control.scheduler.placer.nodes:
                yield f"a node that drains, with {node.drain.remaining or 'nothing'}"
            if (
                node.resource_pool.leases
                or node.resource_pool.ledger.available != node.resource_pool.ledger.total
            ):
                yield f"a booking, which leaves {node.resource_pool.ledger.available}"
        for process in kernel.processes:
            if process.alive and (client := process.client) and not client.control.failure:
                yield from (f"a task of {process.name}" for _ in client.tasks.unfinished)
                yield from (f"a hold of {process.name}" for _ in client.objects._holds)
            elif process.alive and type(process) is Node and (storage := process.storage):
                usage = storage.store.usage()
                if usage != type(usage)(0, usage.capacity, 0, 0):
                    yield f"{usage} in {process.name}"
                if storage.store._allocator.used:
                    yield f"a slab in {process.name}"
                yield from ("a file" for path in kernel.files if path.startswith(storage.directory))

    def survivors(self):
        """What remains, though every driver has left."""
        yield from (p.name for p in self._world.kernel.processes if p.alive and type(p) is Worker)
        if self._world.head.alive:
            workers = self._control.workers
            tables = (self._control.clients, workers.all, workers._pools, workers._pool_of)
            yield from (f"control's {entry!r}" for table in tables for entry in table)
            yield from self.leftovers()
