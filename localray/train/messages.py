"""What a worker and the driver tell each other. Metrics travel as `codec.encode` makes them."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from localray import cloudpickle
from localray.filesystems.location import Location
from localray.train.context import Position
from localray.training.checkpoint import Checkpoint
from localray.training.session import TuneContext


class Assignment(NamedTuple):
    """Driver to worker, before any of the user's code runs."""

    position: Position
    variables: dict[str, str]
    home: Location  # The run's directory.
    marker: Location  # A file that the driver has written there.
    is_marker_new: bool  # If so, a network file system may take a moment to show it.
    # This is part of the name of everything that this gang writes, and differs between gangs.
    series: str
    checkpoint: Checkpoint | None
    metadata: dict[str, Any]
    trial: TuneContext


class Part(NamedTuple):
    """One rank's files of a checkpoint."""

    checkpoint: Checkpoint  # Where they are.
    is_draft: bool  # Whether the driver has yet to move them into place.


# Events, from worker to driver


class Reported(NamedTuple):
    """`report` was called. If it has a checkpoint, `Uploaded` follows."""

    metrics: Any
    has_checkpoint: bool = False
    directory_name: str | None = None


class Uploaded(NamedTuple):
    report: int  # How many reports the rank had made before the one with this checkpoint.
    part: Part | None  # None if the upload failed.


class Asked(NamedTuple):
    """A thread of the worker waits for the `Answer` with this id."""

    id: int
    question: Question


class Flushed(NamedTuple):
    """The reply to `Flush`."""


class Returned(NamedTuple):
    value: Any  # Only rank 0 sends its own, as a ref, so that a poll can always be loaded.
    # It counts the passes that the rank has begun over each dataset that is split.
    passes: Mapping[str, int] = {}


class Failed(NamedTuple):
    """The function raised. The driver makes one itself for a worker that died."""

    error: Exception
    description: str  # With the traceback.

    def __reduce__(self) -> tuple[Any, ...]:
        summary = f"{type(self.error).__name__}: {self.error}"
        return _load_failure, (cloudpickle.dumps(self.error), summary, self.description)


def _load_failure(pickled: bytes, summary: str, description: str) -> Failed:
    """The error's class may come from a library that only the workers have."""
    try:
        return Failed(pickle.loads(pickled), description)
    except Exception:
        return Failed(RuntimeError(summary), description)


class Stillness(NamedTuple):
    """For how long the training thread has been in one place, without reporting."""

    seconds: float = 0.0
    collective: str | None = None  # The name of the collective operation that it is in.


class Delivery(NamedTuple):
    """The reply to a poll. The next poll confirms that the driver has dealt with it."""

    events: list[Event]
    stillness: Stillness = Stillness()


# Questions


class Settle(NamedTuple):
    """Answer once the checkpoints of each rank's first so many reports are stored."""

    reports: int
    # A rank that is about to read a checkpoint would get an older one if this went on without a
    # lagging rank.
    is_reading: bool = False


class Meet(NamedTuple):
    """Answer with rank 0's value once all ranks have asked."""

    operation: str
    value: bytes | None


class ListCheckpoints(NamedTuple):
    only_latest: bool


class PutChunk(NamedTuple):
    """From a worker that cannot reach the storage. The chunks of a file come in order."""

    report: int
    file: str
    data: bytes


class FinishPart(NamedTuple):
    """Store the chunks of a report's checkpoint, and answer with their Part."""

    report: int
    directory_name: str | None


class ListFiles(NamedTuple):
    checkpoint: Checkpoint


class GetChunk(NamedTuple):
    checkpoint: Checkpoint
    file: str
    offset: int


# Orders, from driver to worker


class Answer(NamedTuple):
    id: int
    value: Any = None
    error: Exception | None = None


class Hurry(NamedTuple):
    """Another rank waits, so deliver as soon as you have made so many reports."""

    reports: int


class Flush(NamedTuple):
    """Another rank has failed, so deliver what you have."""


RelayQuestion = PutChunk | FinishPart | ListFiles | GetChunk
Question = Settle | Meet | ListCheckpoints | RelayQuestion
Event = Reported | Uploaded | Asked | Flushed | Returned | Failed
Order = Answer | Hurry | Flush

PREEMPTION = "get_preemption_info"  # The meeting whose value the driver supplies.
CHUNK = 8 << 20  # Bytes of a file in one message.
