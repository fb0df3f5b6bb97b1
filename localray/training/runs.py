"""The directory of a Train run, as docs/reference/formats.md describes it.

It is not in Train, because `Result`, which Tune shares, reads it. Reading needs no runtime, takes
no lock and changes nothing.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.training import codec
from localray.training.checkpoint import Checkpoint
from localray.training.errors import TuneError
from localray.training.lock import LOCK_NAME
from localray.training.records import SIGNS_OF_DAMAGE, Json, plain_name
from localray.training.retention import CheckpointConfig, SavedCheckpoint

FORMAT, VERSION = "localray.train.run", 1
RECORD, TRAINER, HISTORY = "run.json", "trainer.json", "metrics"
MARKER = ".reach"

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class KeptCheckpoint(NamedTuple):
    name: str  # Of its directory in the run's.
    metrics: Any  # Encoded.
    path: str | None = None  # Where it is instead, if the worker has stored it elsewhere.


@dataclass
class RunRecord:
    """The content of run.json. Metrics, the return value and the error stay encoded."""

    status: str = "running"
    attempts: int = 0  # The gangs that have started, in all calls of `fit` together.
    next_checkpoint: int = 0
    checkpoints: list[KeptCheckpoint] = field(default_factory=list)  # Oldest first.
    retention: CheckpointConfig = field(default_factory=CheckpointConfig)
    metrics: Any = None
    return_value: Any = None
    error: Any = None

    def to_bytes(self) -> bytes:
        kept = [each._asdict() for each in self.checkpoints]
        retention = {name: getattr(self.retention, name) for name in _RETENTION}
        content = {**vars(self), "checkpoints": kept, "retention": retention}
        return _dumps({"format": FORMAT, "version": VERSION, **content}).encode()

    def saved(self) -> list[SavedCheckpoint]:
        return [SavedCheckpoint(each.name, codec.decode(each.metrics)) for each in self.checkpoints]

    def locate(self, home: Location) -> dict[str, Checkpoint]:
        """Each kept checkpoint by its name, oldest first."""
        return {each.name: locate(each, home) for each in self.checkpoints}


_RETENTION = ("num_to_keep", "checkpoint_score_attribute", "checkpoint_score_order")


def locate(kept: KeptCheckpoint, home: Location) -> Checkpoint:
    if kept.path is None:
        return Checkpoint((home / kept.name).path, home.filesystem)
    return Checkpoint(kept.path, None if "://" in kept.path else home.filesystem)


def exists(home: Location) -> bool:
    return (home / RECORD).exists()


def read_record(home: Location) -> RunRecord:
    with _blaming(home / RECORD):
        data = read_versioned(home / RECORD)
        record = RunRecord(
            str(data["status"]),
            int(data["attempts"]),
            int(data["next_checkpoint"]),
            [
                KeptCheckpoint(plain_name(each["name"]), dict(each["metrics"]), each["path"])
                for each in data["checkpoints"]
            ],
            CheckpointConfig(**{name: data["retention"][name] for name in _RETENTION}),
            data["metrics"],
            data["return_value"],
            data["error"],
        )
        codec.decode(data, unpickle=False)
        return record


def read_versioned(file: Location) -> Json:
    with _blaming(file):
        data: Json = json.loads(file.read())
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] > VERSION:
            raise TuneError(
                f"The run in {file.parent} has format version {data['version']}, but this "
                f"localray reads up to version {VERSION}. Upgrade localray."
            )
        return data


def history_line(attempt: int, rank: int, report: int, metrics: Any) -> str:
    return f'{{"attempt":{attempt},"rank":{rank},"report":{report},"metrics":{_dumps(metrics)}}}\n'


def read_history(home: Location) -> Iterator[Json]:
    """Each report of each rank, with its metrics decoded, in the order in which they arrived."""
    for name in (home / HISTORY).names():
        if name.endswith(".jsonl") and not name.startswith("."):
            for line in (home / HISTORY / name).read().splitlines():
                with contextlib.suppress(*SIGNS_OF_DAMAGE):  # A line that a crash has torn.
                    row = json.loads(line)
                    place = {key: int(row[key]) for key in ("attempt", "rank", "report")}
                    yield {**place, "metrics": dict(codec.decode(row["metrics"]))}


def check_checkpoint_name(name: Any) -> None:
    try:
        is_taken = plain_name(name) in (RECORD, TRAINER, HISTORY)
    except ValueError:
        is_taken = True
    if is_taken or "\0" in name or name.startswith((LOCK_NAME, MARKER, files.PARTIAL_PREFIX)):
        raise ValueError(
            "checkpoint_dir_name must be a name without a slash, such as 'epoch=3', and none that "
            f"the run's directory uses itself, but got {name!r}."
        )


@contextlib.contextmanager
def _blaming(file: Location) -> Iterator[None]:
    try:
        yield
    except SIGNS_OF_DAMAGE as error:
        raise TuneError(
            f"{file} is damaged ({type(error).__name__}: {error}). Nothing was changed. Put back a "
            "copy of that file, or choose another name and pass one of the checkpoints beside it "
            "as resume_from_checkpoint."
        ) from None
