"""Writes an experiment: a snapshot now and then, and a journal of the changes since.

The files are a valid experiment at every moment, so being killed needs no handling:

- a commit is one line of the journal, which counts whole or not at all;
- a snapshot is renamed into place after the empty journal that it names exists;
- a file is deleted only after the stored state has stopped referring to it.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from datetime import datetime, timedelta, timezone
from io import FileIO

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.training.records import Json
from localray.training.storage_context import StorageContext
from localray.tune.storage import records
from localray.tune.storage.mirror import Mirror
from localray.tune.storage.reading import snapshot_names

_STAMP = "%Y-%m-%d_%H-%M-%S_%f"
_PERIOD = 10  # Seconds between snapshots, at the least.
_TIME_SHARE = 50  # They take at most a fiftieth of the time, so the cost per trial is constant.
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class ExperimentWriter:
    """One for each run of an experiment. It never changes what an earlier run wrote."""

    def __init__(
        self, storage: StorageContext, mirror: Mirror | None, period: float | None
    ) -> None:
        self._mirror = mirror
        self._period = period
        self._directory = storage.experiment_driver_staging_path
        os.makedirs(self._directory, exist_ok=True)
        earlier = snapshot_names(Location(self._directory))
        self.is_first_run = not earlier
        self._stamp = _stamp_after(earlier)
        self._generation = 0
        self._journal: FileIO | None = None
        self._journal_name: str | None = None
        self._changes: list[Json] = []
        self._obsolete: list[Location] = []
        self._unsaved = False  # Whether the journal has anything.
        self._next_snapshot = 0.0

    def note(self, change: Json) -> None:
        self._changes.append(change)

    def delete_later(self, location: Location) -> None:
        """Delete something once the changes noted so far are in storage."""
        self._obsolete.append(location)

    def commit(self, elapsed: float) -> None:
        if not self._changes:
            return
        assert self._journal, "the first snapshot comes before any commit"
        line = f"{_dumps({'elapsed': elapsed, 'changes': self._changes})}\n".encode()
        self._changes.clear()
        self._unsaved = True
        with files.naming(str(self._journal.name)):
            while line:
                line = line[self._journal.write(line) :]
        self._delete_obsolete()

    def wants_snapshot(self) -> bool:
        return self._unsaved and time.monotonic() >= self._next_snapshot

    def snapshot(self, content: Json, *, final: bool = False) -> None:
        """`content` includes the changes noted so far. Nothing can be added to a `final` one."""
        started = time.monotonic()
        self._generation += 1
        name = None if final else f"{records.JOURNAL_PREFIX}{self._stamp}-{self._generation}.jsonl"
        header = {"format": records.FORMAT, "version": records.VERSION, "journal": name}
        data = _dumps({**header, **content}).encode()
        with self._mirror.records_lock if self._mirror else contextlib.nullcontext():
            self._replace_records(data, name)
        self._changes.clear()
        self._unsaved = False
        self._delete_obsolete()
        pause = max(_PERIOD, _TIME_SHARE * (time.monotonic() - started))
        self._next_snapshot = started + (pause if self._period is None else self._period)

    def close(self) -> None:
        if self._journal:
            self._journal.close()
        self._journal = None

    def _replace_records(self, snapshot: bytes, name: str | None) -> None:
        """`name` is that of the new journal."""
        self.close()
        if name:
            self._journal = FileIO(f"{self._directory}/{name}", "w")
        file = f"{self._directory}/{records.SNAPSHOT_PREFIX}{self._stamp}.json"
        files.write(file, snapshot, sync=True)
        if previous := self._journal_name:
            files.remove(f"{self._directory}/{previous}")
        self._journal_name = name

    def _delete_obsolete(self) -> None:
        delete = self._mirror.delete_later if self._mirror else Location.remove
        while self._obsolete:
            delete(self._obsolete.pop())


def _stamp_after(snapshots: list[str]) -> str:
    """The time in UTC, or if a clock was wrong, something that still sorts after the others."""
    stamp = datetime.now(timezone.utc).strftime(_STAMP)
    latest = snapshots[-1][len(records.SNAPSHOT_PREFIX) : -len(".json")] if snapshots else ""
    if stamp > latest:
        return stamp
    try:
        return (datetime.strptime(latest, _STAMP) + timedelta(microseconds=1)).strftime(_STAMP)
    except ValueError:  # It has been renamed.
        return f"{latest}_{stamp}"
