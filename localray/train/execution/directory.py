"""Writes a run's directory. Only the driver does, apart from the files of checkpoints.

The directory is a valid run at every moment, so being killed needs no handling: a checkpoint is
in place before the record names it, and is deleted only after the record has stopped naming it.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from localray.filesystems import files, outages
from localray.filesystems.files import append
from localray.filesystems.location import Location
from localray.train.checkpoints import ReportedCheckpoint
from localray.train.control.rounds import Round
from localray.train.errors import UnusableRunError
from localray.train.messages import Part
from localray.training import codec, runs
from localray.training.checkpoint import Checkpoint
from localray.training.errors import TuneError
from localray.training.lock import locked
from localray.training.records import SNAPSHOT_PREFIX, plain_name
from localray.training.retention import CheckpointConfig, surplus, worst_first
from localray.training.scores import score
from localray.training.shelf import Draft, checkpoint_name, clear_drafts
from localray.training.storage_context import StorageContext

_logger = logging.getLogger("localray.train")

_UPLOAD_PERIOD = (
    30.0  # Seconds between two files of metrics in remote storage, which cannot append.
)
_MOST_UNSENT = 100_000  # Lines of metrics.
_IN_A_SERIES = re.compile(r"checkpoint_[0-9a-f]{13,}_[0-9]{6,}")
_OBSOLETE = files.partial_name("obsolete")  # It names the checkpoints that are being dropped.
_FOREIGN = {
    SNAPSHOT_PREFIX: "a Tune experiment",
    "checkpoint_manager_snapshot.json": "a run of Ray's, whose format localray does not read",
}


@contextlib.contextmanager
def opened(home: Location, retention: CheckpointConfig) -> Iterator[RunDirectory]:
    """Lock the directory, and prove that it can be written."""
    storage = StorageContext.at(home)
    with contextlib.ExitStack() as stack:
        try:
            local = storage.make_staging_directory()
            stack.enter_context(locked(local, f"The run in {home}"))
            if home.is_remote:
                stack.callback(files.discard, local)
            directory = RunDirectory(home, retention)
            stack.callback(directory.remove_marker)
        except TuneError as error:
            raise UnusableRunError(str(error)) from None
        except (UnusableRunError, ImportError):
            raise
        except Exception as error:  # Each kind of storage has errors of its own.
            raise UnusableRunError(
                f"The run cannot be stored in {home} ({type(error).__name__}: {error}). Give "
                "RunConfig a storage_path that can be written."
            ) from error
        yield directory


class RunDirectory:
    def __init__(self, home: Location, retention: CheckpointConfig) -> None:
        self.home = home
        self.marker = home / f"{runs.MARKER}-{os.urandom(8).hex()}"
        names = home.names()
        self.record = runs.read_record(home) if runs.RECORD in names else _new_record(home, names)
        self.record.retention = retention
        self._lines: list[str] = []
        self._segment = 0
        self._uploaded_at = time.monotonic()
        self._leader = 0  # The lowest rank of this gang that has reported.
        # These are the names of this gang's kept checkpoints, by report.
        self._names: dict[int, str] = {}
        self._has_warned_of_score = False
        self._forget_missing()
        self._saved_names = {each.name for each in self.record.checkpoints}
        self.marker.write(b"driver")
        self._first_attempt = self.record.attempts + 1
        for name in names:
            if name.startswith(runs.MARKER):
                self._delete(home / name)

    @property
    def latest(self) -> Checkpoint | None:
        kept = self.record.checkpoints
        return runs.locate(kept[-1], self.home) if kept else None

    @property
    def is_marker_new(self) -> bool:
        return self.record.attempts == self._first_attempt

    def listed(self, only_latest: bool) -> list[ReportedCheckpoint]:
        record, kept = self.record, self.record.checkpoints[-1:]
        if not only_latest:
            by_name = {each.name: each for each in record.checkpoints}
            kept = [by_name[each.name] for each in worst_first(record.saved(), record.retention)]
        return [
            ReportedCheckpoint(runs.locate(each, self.home), codec.decode(each.metrics))
            for each in kept
        ]

    def remove_marker(self) -> None:
        self._delete(self.marker)

    def begin_attempt(self, size: int) -> None:
        record = self.record
        record.attempts += 1
        record.status, record.error, record.return_value = "running", None, None
        self._segment, self._leader, self._names = 0, size, {}
        self._save()

    def clear_unfinished(self) -> None:
        """Remove the files that no record names. Call it while no worker lives."""
        clear_drafts(self.home)
        # The saved record and the one in memory differ if saving has failed or was interrupted, so
        # the checkpoints of both are kept.
        kept = self._saved_names | {each.name for each in self.record.checkpoints}
        with contextlib.suppress(Exception):  # The next run tries again.
            names = set(self.home.names())
            unwanted = set(filter(_IN_A_SERIES.fullmatch, names if self.home.is_remote else ()))
            if _OBSOLETE in names:
                unwanted.update(map(plain_name, json.loads((self.home / _OBSOLETE).read())))
            for name in unwanted - kept:
                self._delete(self.home / name)
            if _OBSOLETE in names and self._saved_names == kept:
                self._delete(self.home / _OBSOLETE)

    def end(self, status: str, *, error: Any = None, return_value: Any = None) -> None:
        self.record.status, self.record.error = status, error
        self.record.return_value = return_value
        self._save()

    # Metrics

    def add_metrics(self, rank: int, report: int, metrics: Any) -> None:
        self._lines.append(runs.history_line(self.record.attempts, rank, report, metrics))
        if rank <= self._leader:
            self._leader, self.record.metrics = rank, metrics

    def flush(self, *, at_once: bool = False) -> None:
        is_due = time.monotonic() >= self._uploaded_at + _UPLOAD_PERIOD
        is_due = is_due or at_once or not self.home.is_remote or len(self._lines) > _MOST_UNSENT
        if not (self._lines and is_due):
            return
        data = "".join(self._lines).encode()
        file = self.home / runs.HISTORY / f"{self.record.attempts:06}-{self._segment:06}.jsonl"
        if self.home.is_remote:
            self.patiently(lambda: file.write(data))
            self._segment, self._uploaded_at = self._segment + 1, time.monotonic()
        else:
            os.makedirs(file.parent.path, exist_ok=True)
            append(file.path, data)
        self._lines.clear()

    # Checkpoints

    def keep(self, round: Round) -> Checkpoint | None:
        """Make a checkpoint of the round's parts, and delete those that are now surplus."""
        parts = [part for _, part in sorted(round.parts.items()) if part]
        if round.is_late and (name := self._names.get(round.index)):
            self._assemble(parts, name)
            return None
        if round.is_late and round.index < max(self._names, default=0):
            self.discard(round)  # The checkpoint that it belongs to has been deleted.
            return None
        # As in Ray, the metrics are those of the lowest rank that has handed in files.
        kept = self._place(parts, round.directory_name, round.metrics[min(round.parts)])
        record = self.record
        record.checkpoints = [each for each in record.checkpoints if each.name != kept.name]
        record.checkpoints.append(kept)
        self._names[round.index] = kept.name
        # A checkpoint that a worker has stored elsewhere belongs to the user, and is never deleted.
        obsolete = [each.name for each in self._drop_surplus() if each.path is None]
        # The names are written down first, so that the next run can delete these checkpoints if the
        # driver is stopped before it has done so.
        if obsolete:
            self.patiently(lambda: (self.home / _OBSOLETE).write(json.dumps(obsolete).encode()))
        self._save()
        for name in obsolete:
            self._delete(self.home / name)
        return runs.locate(kept, self.home)

    def discard(self, round: Round) -> None:
        for part in round.parts.values():
            if part and part.is_draft:
                files.discard(part.checkpoint.path)

    def patiently(self, action: Callable[[], Any]) -> Any:
        return outages.outlast(action, self.home) if self.home.is_remote else action()

    def _place(self, parts: list[Part], name: str | None, metrics: Any) -> runs.KeptCheckpoint:
        number = self.record.next_checkpoint
        self.record.next_checkpoint += 1
        if any(part.is_draft for part in parts):
            if name is None:
                # A driver may have died before it could record a checkpoint of this name.
                files.remove((self.home / (name := checkpoint_name(number))).path)
            self._assemble(parts, name)
            return runs.KeptCheckpoint(name, metrics)
        place = parts[0].checkpoint._location
        if place.parent.path == self.home.path:
            return runs.KeptCheckpoint(place.name, metrics)
        known = (each.name for each in self.record.checkpoints if each.path == place.path)
        return runs.KeptCheckpoint(next(known, checkpoint_name(number)), metrics, place.path)

    def _assemble(self, parts: list[Part], name: str) -> None:
        """Merge the ranks' parts. Where files have the same name, the lowest rank's stays."""
        target = (self.home / name).path
        for part in reversed(parts):
            if part.is_draft and os.path.exists(target):
                _move_into(part.checkpoint.path, target)
            elif part.is_draft:
                part.checkpoint._location.appears()
                Draft(name, part.checkpoint.path).accept()

    def _drop_surplus(self) -> list[runs.KeptCheckpoint]:
        record = self.record
        if record.retention.num_to_keep is None:
            return []
        saved, metric = record.saved(), record.retention.checkpoint_score_attribute
        if metric and score(saved[-1].metrics, metric) is None and not self._has_warned_of_score:
            self._has_warned_of_score = True
            _logger.warning(
                "%s came with no number for the checkpoint_score_attribute %r, so it counts as the "
                "worst. Its metrics are %s.",
                saved[-1].name,
                metric,
                list(saved[-1].metrics),
            )
        names = {each.name for each in surplus(saved, record.retention)}
        dropped = [each for each in record.checkpoints if each.name in names]
        record.checkpoints = [each for each in record.checkpoints if each.name not in names]
        self._names = {index: name for index, name in self._names.items() if name not in names}
        return dropped

    def _forget_missing(self) -> None:
        names = set(self.home.names())
        kept = self.record.checkpoints
        if gone := [each.name for each in kept if each.path is None and each.name not in names]:
            _logger.warning("Going on without %s, deleted from %s.", ", ".join(gone), self.home)
            self.record.checkpoints = [each for each in kept if each.name not in gone]

    def _save(self) -> None:
        self.flush(at_once=True)
        file, data = self.home / runs.RECORD, self.record.to_bytes()
        if self.home.is_remote:
            self.patiently(lambda: file.write(data))
        else:
            files.write(file.path, data, sync=True)
        self._saved_names = {each.name for each in self.record.checkpoints}

    def _delete(self, location: Location) -> None:
        try:
            location.remove()
        except Exception as error:  # Storage may forbid deleting, which loses nothing.
            _logger.warning("Cannot delete %s, which is obsolete (%s).", location, error)


def _new_record(home: Location, names: list[str]) -> runs.RunRecord:
    for prefix, owner in _FOREIGN.items():
        if any(name.startswith(prefix) for name in names):
            raise UnusableRunError(
                f"{home} holds {owner}. Choose another name or storage_path. To go on from one of "
                "its checkpoints, pass that as resume_from_checkpoint."
            )
    # Checkpoints that have lost their record are not overwritten.
    taken = [int(name[11:]) for name in names if re.fullmatch(r"checkpoint_[0-9]{6,}", name)]
    return runs.RunRecord(next_checkpoint=max(taken, default=-1) + 1)


def _move_into(draft: str, target: str) -> None:
    Location(draft).appears()
    for directory, _, names in os.walk(draft):
        os.makedirs(inner := os.path.join(target, os.path.relpath(directory, draft)), exist_ok=True)
        for name in names:
            os.replace(os.path.join(directory, name), os.path.join(inner, name))
    files.remove(draft)
