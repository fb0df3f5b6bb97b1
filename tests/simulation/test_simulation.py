"""A quick, fixed set of seeds, and the proof that the simulator notices a bug."""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from localray.client.objects.slabs import Slabs
from localray.client.objects.table import ObjectTable
from localray.client.routes.leases import Lease
from localray.control.blobs import Blobs
from localray.control.ledger import Ledger
from localray.control.references import ReferenceTable
from localray.control.workers import Workers
from localray.node.audits import Auditor
from localray.node.note_reader import NoteReader
from localray.node.storage import Storage
from localray.store.store import Store
from localray.worker.execution import Executor
from localray.worker.replies import Replies
from localray.worker.tasks import TaskServer
from tests.simulation import seams, world

# In which method, what to replace, with what, and what the simulator must then say.
BUGS = {
    "a task is booked on any CPU that is left": (
        Ledger.fits,
        "get(name, 0) < amount",
        "get(name, 0) <= 0",
        "is over-booked",
    ),
    "a result leaves without an escrow": (Replies.confirm, "if keeps:", "if False:", "is freed"),
    "an object is fetched once for each waiter": (
        ObjectTable.fetch,
        "entry not in self._fetching.setdefault(entry.id, [])",
        "self._fetching.setdefault(entry.id, []) is not None",
        "is resolved twice",
    ),
    "a blob is freed under its reader": (
        Store.free,
        "self._settle(blob)",
        "pins, blob.pins = blob.pins, 0; self._settle(blob); blob.pins = pins",
        "changed under its reader|KeyError",
    ),
    "a worker starts a task after its deadline": (
        TaskServer._on_run,
        "now() > run.expires",
        "False",
        "has run 2 times",
    ),
    "a running task is taken back": (Lease._check_deadline, "keep=1", "keep=0", "has run 2 times"),
    "a dead client keeps its refs": (
        ReferenceTable.forget,
        "self.release_all(client)",
        "pass",
        "leaks|outlives",
    ),
    "a call waits at its actor for a rebuild": (
        Executor.unpack_arguments,
        "blocks, recover,",
        "blocks, bool(self._context.actor),",
        "hangs",
    ),
    "a reader trusts its first look at the stamp": (
        Slabs.read,
        "if arena.has_stamp(blob.offset + size, blob.id):  # Only now does it count.",
        "if True:",
        "changed under its reader|Unpickling|is that of|RaySystemError",
    ),
    "a block is reused with its stamp intact": (
        Storage._erase_stamp,
        "self.arena.erase_stamp(end)",
        "pass",
        "changed under its reader|Unpickling|is that of|RaySystemError",
    ),
    "a block is reused before the notes are read": (
        NoteReader._serve_waiting,
        "self.catch_up()",
        "pass",
        "changed under its reader|Unpickling|is that of|RaySystemError",
    ),
    "the results of lost attempts are never freed": (
        Auditor.add,
        "self._young.append(id)",
        "pass",
        "leaks|outlives",
    ),
    "the audit frees the blob of an unfinished call": (
        Blobs.audit,
        "if call in calls:",
        "if False:",
        "has dropped a held blob|hangs",
    ),
    "a disconnect does not read the notes first": (
        Storage._disconnect,
        "self._notes.catch_up()",
        "pass",
        "has dropped a held blob|hangs",
    ),
    "nobody hears a worker's verdict": (
        Workers._record_death,
        "callback(verdict)",
        "pass",
        "hangs",
    ),
}


@pytest.fixture(autouse=True)
def simulated_system():
    with seams.installed():
        yield


def failure_of(seed):
    try:
        world.run(seed)
    except Exception as error:
        return f"{error!r}. Replay it with: python -m tests.simulation {seed}"
    return ""


def plant(monkeypatch, method, right, wrong):
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1, f"{method.__qualname__} has changed, so plant this bug anew"
    scope = {}
    source = f"from __future__ import annotations\n{source.replace(right, wrong)}"
    exec(source, method.__globals__, scope)
    monkeypatch.setattr(method, "__code__", scope[method.__name__].__code__)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_nothing_goes_wrong(first):
    assert not list(filter(None, map(failure_of, range(first, first + 100))))


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *change, symptom = BUGS[bug]
    plant(monkeypatch, *change)

    assert any(re.search(symptom, failure_of(seed)) for seed in range(1000))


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
