"""What an experiment was started with, stored so that `Tuner.restore` needs only the trainable."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from localray.core.text import without_credentials
from localray.filesystems.location import Location
from localray.training import codec
from localray.training.errors import TuneError
from localray.training.records import Json
from localray.tune import saving
from localray.tune.config import CheckpointConfig, FailureConfig, RunConfig, SyncConfig, TuneConfig
from localray.tune.storage.reading import StoredExperiment, blaming

_logger = logging.getLogger("localray.tune")

# The place is not stored, so that the directory can be moved.
_RUN_FIELDS = ("verbose", "stop", "callbacks", "progress_reporter", "log_to_file")
_FAILURE_FIELDS = ("max_failures", "fail_fast")  # Train's FailureConfig has more.


def encode(
    trainable_name: str,
    space: dict[str, Any],
    tune: TuneConfig,
    run: RunConfig,
    first_checkpoint: str | None,
) -> Json:
    """`space` has placeholders for the user's objects."""
    tune_fields = {key: item for key, item in vars(tune).items() if key != "chdir_to_trial_dir"}
    run_fields = {name: saving.encode(getattr(run, name)) for name in _RUN_FIELDS}
    if run.sync_config:
        run_fields["sync_config"] = codec.encode(dataclasses.asdict(run.sync_config))
    return {
        "trainable_name": trainable_name,
        "parameters": sorted(map(str, space)) if isinstance(space, dict) else [],
        "param_space": saving.encode(space),
        "first_checkpoint": first_checkpoint,
        "tune_config": {name: saving.encode(value) for name, value in tune_fields.items()},
        "run_config": run_fields,
        "failure_config": codec.encode(
            {name: getattr(run.failure_config, name) for name in _FAILURE_FIELDS}
        ),
        "checkpoint_config": codec.encode(dataclasses.asdict(run.checkpoint_config)),
    }


class SavedSettings:
    """Each is rebuilt when asked for, so that one that no longer loads stands in nobody's way."""

    def __init__(self, stored: StoredExperiment) -> None:
        if stored.settings is None:
            place = without_credentials(stored.path)
            raise TuneError(f"The experiment in {place} was not run by Tuner or tune.run.")
        self._stored = stored
        self._data = stored.settings
        self.trainable_name: str = self._data["trainable_name"]
        self.parameters: list[str] = self._data["parameters"]
        self.first_checkpoint: str | None = self._data["first_checkpoint"]

    def param_space(self) -> dict[str, Any]:
        remedy = "Pass param_space to Tuner.restore() to supply it again."
        placeholders = self._stored.placeholders
        for path, value in placeholders.objects.items():
            if isinstance(value, codec.Unloadable):
                raise TuneError(f"{value} at {path!r} of param_space cannot be loaded. {remedy}")
        try:
            with blaming(self._stored.snapshot_file):
                return dict(placeholders.reveal(saving.decode(self._data["param_space"])))
        except saving.UnreadableError as error:
            raise TuneError(f"The stored param_space is unusable. {error} {remedy}") from error

    def num_samples(self) -> int:
        with blaming(self._stored.snapshot_file):
            return int(self._data["tune_config"]["num_samples"])

    def tune_config(self) -> TuneConfig:
        fields = self._data["tune_config"]
        with blaming(self._stored.snapshot_file):
            return TuneConfig(**{name: _essential(name, data) for name, data in fields.items()})

    def run_config(self, directory: Location) -> RunConfig:
        fields = self._data["run_config"]
        with blaming(self._stored.snapshot_file):
            callbacks = fields["callbacks"] or []
            sync = codec.decode(fields.get("sync_config"))
            return RunConfig(
                name=directory.name,
                storage_path=directory.parent.path,
                storage_filesystem=directory.filesystem,
                failure_config=FailureConfig(**self._data["failure_config"]),
                checkpoint_config=CheckpointConfig(**self._data["checkpoint_config"]),
                sync_config=sync and SyncConfig(**sync),
                callbacks=[found for data in callbacks if (found := _dispensable(data))],
                progress_reporter=_dispensable(fields["progress_reporter"]),
                **{key: _essential(key, fields[key]) for key in ("verbose", "stop", "log_to_file")},
            )


def _essential(name: str, data: Any) -> Any:
    try:
        return saving.decode(data)
    except saving.UnreadableError as error:
        raise TuneError(
            f"The experiment's {name} cannot be restored. {error} To supply the settings again, "
            "call tune.run(trainable, name=..., storage_path=..., resume=True) with them."
        ) from error


def _dispensable(data: Any) -> Any:
    try:
        return saving.decode(data)
    except saving.UnreadableError as error:
        _logger.warning("Going on without a callback or reporter. %s", error)
        return None
