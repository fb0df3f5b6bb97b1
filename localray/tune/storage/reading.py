"""Reads a stored experiment. Needs no runtime, takes no lock and changes nothing."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from localray.filesystems.location import Location
from localray.training import codec
from localray.training.checks import check_metric, check_mode
from localray.training.errors import TuneError
from localray.training.records import SIGNS_OF_DAMAGE, Json, plain_name
from localray.training.storage_context import StorageContext
from localray.tune.errors import NoExperimentError
from localray.tune.placeholders import Placeholders
from localray.tune.storage import records
from localray.tune.trial import Trial


@dataclass
class StoredExperiment:
    name: str
    path: str
    snapshot_file: Location
    metric: str | None
    mode: str | None
    trials: list[Trial]
    elapsed: float  # Seconds that it has run, in all its runs together.
    settings: Json | None  # Still encoded.
    state: Json  # Of the searcher, the stopper and the callbacks. Still encoded.
    placeholders: Placeholders


def snapshot_names(directory: Location) -> list[str]:
    """Oldest first."""
    return [
        name
        for name in directory.names()
        if name.startswith(records.SNAPSHOT_PREFIX) and name.endswith(".json")
    ]


def read_experiment(
    path: str | os.PathLike[str] | Location,
    *,
    unpickle: bool = True,
    placeholders: Placeholders | None = None,
) -> StoredExperiment:
    """The latest state. `placeholders` supplies the user's objects in place of the stored ones."""
    directory = Location.of(path)
    storage = StorageContext.at(directory)
    file, snapshot, journal = _snapshot_and_journal(directory)
    with blaming(file):
        if placeholders is None:
            placeholders = Placeholders(codec.decode(snapshot["objects"], unpickle=unpickle))
        elif lacking := sorted(snapshot["objects"].keys() - placeholders.objects.keys()):
            raise TuneError(
                f"The experiment in {directory} has an object at {lacking[0]!r} of its "
                "param_space, but the one given now has none there. Give the same space."
            )
        check_metric(snapshot["metric"])
        check_mode(snapshot["mode"])
        decoder = records.Decoder(storage, placeholders, unpickle)
        for record in snapshot["trials"]:
            decoder.add(record)
        stored = StoredExperiment(
            storage.experiment_dir_name,
            directory.path,
            file,
            snapshot["metric"],
            snapshot["mode"],
            [],
            float(snapshot["elapsed"]),
            records.settings(snapshot["settings"]),
            {key: snapshot["state"][key] for key in records.STATE},
            placeholders,
        )
    with blaming(directory / str(snapshot["journal"])):
        for entry in _whole_lines(journal):
            stored.elapsed = float(entry["elapsed"])
            for change in entry["changes"]:
                decoder.apply(change)
        stored.trials = decoder.trials()
    return stored


def read_results(trial: Trial) -> list[dict[str, Any]]:
    """Every result in the trial's result.json. A retry repeats those since its checkpoint."""
    return read_results_in(trial._location)


def read_results_in(trial_directory: Location) -> list[dict[str, Any]]:
    try:
        lines = (trial_directory / "result.json").read().splitlines()
    except FileNotFoundError:
        return []
    results = []
    for line in lines:
        with contextlib.suppress(ValueError):  # A line that a crash has torn.
            results.append(json.loads(line))
    return results


def check_usable(directory: Location) -> None:
    """Raise unless the directory has no experiment yet, or one that this version can read."""
    if snapshot_names(directory) or (directory / "tuner.pkl").exists():
        _read_snapshot(directory)


def _snapshot_and_journal(directory: Location) -> tuple[Location, Json, bytes]:
    missing = None
    while True:
        file, snapshot = _read_snapshot(directory)
        with blaming(file):
            journal = snapshot["journal"] and plain_name(snapshot["journal"])
        try:
            return file, snapshot, (directory / journal).read() if journal else b""
        except FileNotFoundError:
            # A live run removes its journal once a newer snapshot has replaced this one.
            if journal == missing:
                raise _damaged(file, f"its journal {journal} is missing") from None
            missing = journal


def _read_snapshot(directory: Location) -> tuple[Location, Json]:
    names = snapshot_names(directory)
    if not names and (directory / records.PLAN).exists():
        names = [records.PLAN]
    if not names and not (directory / "tuner.pkl").exists():
        raise NoExperimentError(
            f"There is no experiment in {directory}: it has no {records.SNAPSHOT_PREFIX}*.json. "
            "Give the experiment's own directory, which is storage_path/name."
        )
    file = directory / names[-1] if names else directory
    with blaming(file):
        snapshot = _read_json(file) if names else {}
        if not names or "trial_data" in snapshot or "runner_data" in snapshot:
            raise TuneError(
                f"The experiment in {directory} was written by Ray, whose format localray does "
                "not read. Open it with Ray, or choose another name or storage_path."
            )
        if snapshot["format"] != records.FORMAT:
            raise ValueError(f"its format is {snapshot['format']!r}")
        if snapshot["version"] > records.VERSION:
            raise TuneError(
                f"The experiment in {directory} has format version {snapshot['version']}, but "
                f"this localray reads up to version {records.VERSION}. Upgrade localray."
            )
    return file, snapshot


def _read_json(file: Location) -> Any:
    try:
        return json.loads(file.read())
    except ValueError:
        # pyarrow asks for an object's size and then for that many bytes, and a live run may
        # have replaced the object in between.
        return json.loads(file.read())


def _whole_lines(journal: bytes) -> Iterator[Json]:
    """A line counts once its newline is written. What follows the last one is a torn write."""
    return map(json.loads, journal.split(b"\n")[:-1])


@contextlib.contextmanager
def blaming(file: Location) -> Iterator[None]:
    try:
        yield
    except SIGNS_OF_DAMAGE as error:
        raise _damaged(file, f"{type(error).__name__}: {error}") from None


def _damaged(file: Location, reason: str) -> TuneError:
    return TuneError(
        f"{file} is damaged ({reason}). Nothing was changed. Put back a copy of that file, or "
        "choose another name; the trials' own directories can still be read."
    )
