"""Stores the settings of a Tuner that has not run yet, so that it can already be restored."""

from __future__ import annotations

import json
import os

from localray.filesystems.location import Location
from localray.training import codec
from localray.training.records import Json
from localray.tune.config import RunConfig, TuneConfig
from localray.tune.placeholders import Placeholders
from localray.tune.storage import records, settings
from localray.tune.storage.reading import snapshot_names


def write(
    directory: Location, name: str, param_space: Json, tune: TuneConfig, run: RunConfig
) -> bool:
    """`name` is the trainable's. Returns False, and writes nothing, where an experiment has run."""
    if snapshot_names(directory) or (directory / "tuner.pkl").exists():
        return False
    placeholders = Placeholders()
    snapshot = {
        "format": records.FORMAT,
        "version": records.VERSION,
        "journal": None,
        "metric": tune.metric,
        "mode": tune.mode,
        "settings": settings.encode(name, placeholders.collect(param_space), tune, run, None),
        "state": dict.fromkeys(records.STATE),
        "elapsed": 0.0,
        "objects": codec.encode(placeholders.objects),
        "trials": [],
    }
    if not directory.is_remote:
        os.makedirs(directory.path, exist_ok=True)
    (directory / records.PLAN).write(json.dumps(snapshot, allow_nan=False).encode())
    return True


def exists(directory: Location) -> bool:
    return (directory / records.PLAN).exists()


def withdraw(directory: Location) -> None:
    (directory / records.PLAN).remove()
