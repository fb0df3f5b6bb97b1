"""Who a worker is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from localray.filesystems.location import Location

if TYPE_CHECKING:
    from localray.training.session import TuneContext
    from localray.training.storage_context import StorageContext


class Position(NamedTuple):
    """A worker's place in its gang.

    The ranks of one node are consecutive, unless each worker has labels of its own.
    """

    world_rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    node_rank: int = 0


class TrainContext:
    """A worker's place among the others, and the run that they belong to."""

    def __init__(
        self, position: Position, home: Location, metadata: dict[str, Any], trial: TuneContext
    ) -> None:
        self._position = position
        self._home = home
        self._metadata = metadata
        self._trial = trial

    def get_world_rank(self) -> int:
        """This worker's number, from 0."""
        return self._position.world_rank

    def get_world_size(self) -> int:
        """The number of workers. In an elastic run it may differ after a restart."""
        return self._position.world_size

    def get_local_rank(self) -> int:
        """This worker's number among those on its node."""
        return self._position.local_rank

    def get_local_world_size(self) -> int:
        """The number of workers on this node."""
        return self._position.local_world_size

    def get_node_rank(self) -> int:
        """This node's number among those that have workers."""
        return self._position.node_rank

    def get_experiment_name(self) -> str:
        """The run's name, or the experiment's if a Tuner was given the trainer."""
        return self._trial.experiment_name

    def get_storage(self) -> StorageContext:
        """Where the run is stored, such as `experiment_fs_path`."""
        from localray.training.storage_context import StorageContext

        return StorageContext.at(self._home)

    def get_metadata(self) -> dict[str, Any]:
        """The trainer's `metadata`."""
        return self._metadata

    # In Train's first version every run was a Tune trial.

    def get_trial_name(self) -> str:
        """The trial's name under a Tuner, and otherwise the run's."""
        return self._trial.trial_name

    def get_trial_id(self) -> str:
        """The trial's id under a Tuner, and otherwise one for this call of `fit`."""
        return self._trial.trial_id

    def get_trial_dir(self) -> str:
        """The trial's directory under a Tuner, and otherwise the run's."""
        return self._trial.trial_dir

    def get_trial_resources(self) -> Any:
        """What the workers reserve, as a PlacementGroupFactory."""
        return self._trial.resources
