"""What the code of a trial can ask of Tune. A process runs one trial at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from localray.core.owners import process_state
from localray.filesystems.location import Location
from localray.training.checkpoint import Checkpoint
from localray.training.resources import PlacementGroupFactory

if TYPE_CHECKING:
    from localray.training.storage_context import StorageContext

_UNKNOWN: Any = None


class TuneContext(NamedTuple):
    """Who a trial is. Outside a trial, its names, directory and resources are None."""

    experiment_name: str = _UNKNOWN
    trial_id: str = _UNKNOWN
    trial_name: str = _UNKNOWN
    trial_dir: str = _UNKNOWN
    resources: PlacementGroupFactory = _UNKNOWN
    home: Location | None = None  # The trial's directory in storage.

    def get_experiment_name(self) -> str:
        return self.experiment_name

    def get_trial_id(self) -> str:
        return self.trial_id

    def get_trial_name(self) -> str:
        return self.trial_name

    def get_trial_dir(self) -> str:
        """A local directory for the trial's own files."""
        return self.trial_dir

    def get_trial_resources(self) -> PlacementGroupFactory:
        return self.resources

    def get_storage(self) -> StorageContext | None:
        """Where the trial and its experiment are stored, such as `trial_fs_path`."""
        from localray.training.storage_context import StorageContext

        if (home := self.home) is None:
            return None
        return StorageContext(home.parent.path, "", home.name, home.filesystem)

    # Code that is shared with distributed training asks these. A trial is a world of one.

    def get_world_size(self) -> int:
        return 1

    def get_local_world_size(self) -> int:
        return 1

    def get_world_rank(self) -> int:
        return 0

    def get_local_rank(self) -> int:
        return 0

    def get_node_rank(self) -> int:
        return 0


class Session:
    def __init__(self, context: TuneContext, checkpoint: Checkpoint | None) -> None:
        self.context = context
        self.checkpoint = checkpoint
        self.on_report: Callable[[dict[str, Any], Checkpoint | None], None] | None = None
        # The process is killed without running `atexit`, so trackers close their runs from here.
        self.on_end: list[Callable[[bool], object]] = []  # Each hears whether the trial failed.


def current() -> Session | None:
    return process_state().get(__name__)


def enter(session: Session) -> Session:
    process_state()[__name__] = session
    return session


def report(metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> None:
    """Hand in a result, and perhaps a checkpoint. Both are stored by the time this returns.

    If the trial is to stop, this raises SystemExit instead. Outside a trial it only warns, so
    that a training function can be tried by calling it.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"report() takes a dict of metrics, such as {{'loss': 0.5}}, but got {metrics!r}."
        )
    if not isinstance(checkpoint, Checkpoint | None):
        raise TypeError(
            f"checkpoint must be a Checkpoint, but got {checkpoint!r}. Use "
            "Checkpoint.from_directory(path)."
        )
    if (session := current()) is None:
        import warnings

        warnings.warn("report() has no effect outside the process of a trial.", stacklevel=2)
    elif session.on_report is None:
        raise RuntimeError("A class trainable reports by returning from step(), not by report().")
    else:
        session.on_report(dict(metrics), checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """The trial's latest checkpoint, to go on from. None if it has none, and outside a trial."""
    return session.checkpoint if (session := current()) else None


def get_context() -> TuneContext:
    """The running trial's name, id, directory and resources."""
    return session.context if (session := current()) else TuneContext()
