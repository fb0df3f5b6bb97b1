"""A quick, fixed set of seeds, and the proof that the simulator notices a bug."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from localray.client.calls.lineage import Lineage
from localray.client.calls.tasks import Tasks
from localray.client.objects.slabs import Slabs
from localray.client.objects.table import ObjectTable
from localray.client.routes.leases import Lease
from localray.client.waiting.awaiting import Awaiting
from localray.control import groups, placement
from localray.control.actors import Actor, Actors
from localray.control.blobs import Blobs
from localray.control.ledger import Ledger
from localray.control.memory import MemoryGuard
from localray.control.references import ReferenceTable
from localray.control.shared_values import SharedValues
from localray.control.workers import Workers
from localray.node.audits import Auditor
from localray.node.heartbeats import HeartbeatSender
from localray.node.note_reader import NoteReader
from localray.node.storage import Storage
from localray.store.store import Store
from localray.transport import connection
from localray.worker.async_calls import AsyncCalls
from localray.worker.concurrency import ThreadGroup
from localray.worker.execution import Executor
from localray.worker.loop_replies import LoopReplies
from localray.worker.replies import Replies
from localray.worker.tasks import TaskServer
from tests.simulation import drills, faults, world
from tests.simulation.faults import Faults
from tests.simulation.planting import Bug
from tests.simulation.programs import Program

BUGS = {
    "a task is booked on any CPU that is left": Bug(
        Ledger.fits,
        "get(name, 0) < amount",
        "get(name, 0) <= 0",
        "is over-booked",
    ),
    "a result leaves without an escrow": Bug(Replies.confirm, "if keeps:", "if False:", "is freed"),
    "an object is fetched once for each waiter": Bug(
        ObjectTable.fetch,
        "entry not in self._fetching.setdefault(entry.id, [])",
        "self._fetching.setdefault(entry.id, []) is not None",
        "is resolved twice",
    ),
    "a blob is freed under its reader": Bug(
        Store.free,
        "self._settle(blob)",
        "pins, blob.pins = blob.pins, 0; self._settle(blob); blob.pins = pins",
        "changed under its reader|KeyError",
    ),
    "a worker starts a task after its deadline": Bug(
        TaskServer._on_run,
        "now() > run.expires",
        "False",
        "has run 2 times",
    ),
    "a running task is taken back": Bug(
        Lease._check_deadline, "keep=1", "keep=0", "has run 2 times"
    ),
    "a dead client keeps its refs": Bug(
        ReferenceTable.forget,
        "self.release_all(client)",
        "pass",
        "leaks|outlives",
    ),
    "a call waits at its actor for a rebuild": Bug(
        Executor.unpack_arguments,
        "blocks, recover,",
        "blocks, bool(self._context.actor),",
        "hangs",
    ),
    "a reader trusts its first look at the stamp": Bug(
        Slabs.read,
        "if arena.has_stamp(blob.offset + size, blob.id):  # Only now does it count.",
        "if True:",
        "changed under its reader|Unpickling|is that of|RaySystemError",
    ),
    "a block is reused with its stamp intact": Bug(
        Storage._erase_stamp,
        "self.arena.erase_stamp(end)",
        "pass",
        "changed under its reader|Unpickling|is that of|RaySystemError",
    ),
    "a block is reused before the notes are read": Bug(
        NoteReader._serve_waiting,
        "self.catch_up()",
        "pass",
        "changed under its reader|Unpickling|is that of|RaySystemError",
    ),
    "the results of lost attempts are never freed": Bug(
        Auditor.add,
        "self._young.append(id)",
        "pass",
        "leaks|outlives",
    ),
    "the audit frees the blob of an unfinished call": Bug(
        Blobs.audit,
        "if call in calls:",
        "if False:",
        "has dropped a held blob|hangs",
    ),
    "an event loop stores a result itself": Bug(
        LoopReplies.write,
        "if blob.offset < 0:",
        "if blob.offset < 0 and self._store.finish_write(blob, parts):",
        "loop is blocked",
    ),
    "an event loop fetches what it awaits itself": Bug(
        Awaiting.get_async, "if value and", "if False and", "loop is blocked"
    ),
    "an async call overtakes one whose arguments are being fetched": Bug(
        AsyncCalls._fetch_arguments, "self._last_fetching.get(channel)", "None", "came after call"
    ),
    "a group starts a thread for every call": Bug(
        ThreadGroup.submit, "self._limit", "1000", "a group is over-booked"
    ),
    "nobody hears a worker's verdict": Bug(
        Workers._record_death,
        "callback(verdict)",
        "pass",
        "hangs",
    ),
    "an actor forgets cancels when it has too many": Bug(
        Executor._on_interrupt,
        "context.cancelled.pop(request.call, None)",
        "context.cancelled.pop(request.call, None); return False",
        "though it was reported cancelled",
    ),
    "an exception is never retried": Bug(
        Tasks.on_done, "done.retry and task.retries", "False", "had retries left"
    ),
    "a constructor's crash fails the calls that wait": Bug(
        Actor.status, " and not self.was_constructed", " and False", "crash_constructor has met"
    ),
    "an actor books its resources before its arguments exist": Bug(
        Actors._await_blob,
        "and blob.id in self._blobs.all",
        "and False",
        "hangs",
    ),
    "lost siblings are rebuilt one by one": Bug(
        Lineage._on_order,
        "self._rebuild_descendants(run.recipe, runs)",
        "pass",
        "lose_siblings has met",
    ),
    "retries start while memory is still short": Bug(
        MemoryGuard.on_pressure, "self._set_paused(node, True)", "pass", "OutOfMemoryError"
    ),
    "a group outlives the detached actor that made it": Bug(
        groups._keepers, "else [creator]", "else [job]", "an actor's last life"
    ),
    "work that needs no GPU takes the first bundle": Bug(
        placement._waste, "GPU in unasked, len(unasked)", "False, 0", "crowd_gpu_bundle has met"
    ),
    "a server stops accepting for good in a shortage": Bug(
        connection.serve,
        "reactor.call_later(sockets.RETRY_DELAY, reactor.watch, fd, on_readable)",
        "pass",
        "hangs|leaks|outlives",
    ),
    "a node gives up on a link at once": Bug(
        HeartbeatSender._check, "silence > self._cutoff", "silence > 1.5", "gave cause|has run"
    ),
    "a shared value stays on control's disk": Bug(
        SharedValues.drop, "self._file.free(*kept)", "pass", "on control's disk"
    ),
    "a failed spill is taken for a file": Bug(
        Store._on_spilled, "blob.on_disk = succeeded", "blob.on_disk = True", "gave cause"
    ),
}


# For the bugs that programs with all moves would take hundreds of seeds to meet.
FOCUS = {
    "a worker starts a task after its deadline": [Program.burst],
    "a running task is taken back": [Program.burst],
    "a call waits at its actor for a rebuild": [Program.lose],
    "a reader trusts its first look at the stamp": [Program.share],
    "the audit frees the blob of an unfinished call": [Program.split],
    "an async call overtakes one whose arguments are being fetched": [Program.call_many],
    "an actor forgets cancels when it has too many": [Program.cancel_many],
    "an exception is never retried": [Program.submit],
    "a constructor's crash fails the calls that wait": [drills.crash_constructor],
    "an actor books its resources before its arguments exist": [drills.lose_constructor_argument],
    "lost siblings are rebuilt one by one": [drills.lose_siblings],
    "retries start while memory is still short": [drills.press_memory_for_seconds],
    "a group outlives the detached actor that made it": [drills.restart_group_creator],
    "work that needs no GPU takes the first bundle": [drills.crowd_gpu_bundle],
    "a failed spill is taken for a file": [Program.put_many],
}
# And for those that only one kind of fault brings out.
FAULTS = {
    "a server stops accepting for good in a shortage": Faults.exhaust_descriptors,
    "a node gives up on a link at once": Faults.drop_link,
    "a failed spill is taken for a file": Faults.fill_disk,
}


def failure_of(seed, moves=()):
    try:
        world.run(seed, moves=moves)
    except Exception as error:
        return f"{error!r}. Replay it with: python -m tests.simulation {seed}"
    return ""


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_nothing_goes_wrong(first):
    assert not list(filter(None, map(failure_of, range(first, first + 100))))


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    BUGS[bug].plant(monkeypatch)
    if bug in FAULTS:
        monkeypatch.setattr(faults, "WEIGHTS", {FAULTS[bug]: 1})
    failures = (failure_of(seed, FOCUS.get(bug, ())) for seed in range(1000))

    assert any(re.search(BUGS[bug].symptom, failure) for failure in failures)


def test_a_seed_does_not_depend_on_those_before_it():
    steps = {seed: world.run(seed) for seed in range(30)}

    assert {seed: world.run(seed) for seed in reversed(steps)} == steps


def test_a_seed_takes_the_same_course_in_any_process():
    def trace(seed):
        lines = []
        world.run(seed, lines.append)
        return lines

    def course(lines):  # Without the fields, some of which hold real times and process ids.
        return [line.partition("(")[0] for line in lines]

    traces = {seed: trace(seed) for seed in range(20)}
    seed = max(traces, key=lambda seed: len(traces[seed]))
    replay = subprocess.check_output(
        [sys.executable, "-m", "tests.simulation", str(seed)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "random"},
        text=True,
    )

    assert course(replay.splitlines()) == course(traces[seed])
