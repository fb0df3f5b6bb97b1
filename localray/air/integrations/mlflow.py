"""Logs trials to MLflow, from the driver or from within each trial."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from localray.core.optional import require
from localray.training import session
from localray.training.nested import flatten
from localray.training.scores import as_float
from localray.tune.logger.callbacks import LoggerCallback

if TYPE_CHECKING:
    from localray.tune.trial import Trial

__all__ = ["MLflowLoggerCallback", "setup_mlflow"]


def _mlflow() -> Any:
    return require("mlflow", "logging to MLflow")


def setup_mlflow(
    config: dict[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    experiment_id: str | None = None,
    experiment_name: str | None = None,
    tracking_token: str | None = None,
    artifact_location: str | None = None,
    run_name: str | None = None,
    create_experiment_if_not_exists: bool = False,
    tags: dict[str, Any] | None = None,
    rank_zero_only: bool = True,
) -> Any:
    """Start an MLflow run in this process, log `config` to it, and return the module `mlflow`.

    The experiment is that of `experiment_id`, or else of `experiment_name`, which in a trial is by
    default the trial's name. The run ends with the trial. `rank_zero_only` has no effect in Tune.
    """
    mlflow, trial = _mlflow(), session.current()
    _use_token(tracking_token)
    if tracking_uri:
        mlflow.set_tracking_uri(os.fspath(tracking_uri))
    if registry_uri:
        mlflow.set_registry_uri(registry_uri)
    name = experiment_name or _named_in_environment() or (trial and trial.context.trial_name)
    found = _find_experiment(
        mlflow.MlflowClient(),
        experiment_id,
        name,
        create_experiment_if_not_exists,
        artifact_location,
    )
    mlflow.end_run()  # That of an earlier call, if there is one.
    mlflow.set_experiment(experiment_id=found)
    run_id = mlflow.start_run(run_name=run_name or name, tags=tags).info.run_id
    mlflow.log_params(_named_for_mlflow(config or {}))

    def end_run(failed: bool) -> None:
        # MLflow's active run belongs to a thread, which for a function is not this one.
        client = mlflow.MlflowClient()
        if client.get_run(run_id).info.status == "RUNNING":
            client.set_terminated(run_id, _status(failed))

    if trial:
        trial.on_end.append(end_run)
    return mlflow


class MLflowLoggerCallback(LoggerCallback):
    """Logs each trial as an MLflow run: its config as parameters, and its numbers as metrics.

    The MLflow experiment is made if it does not exist, and is by default named after Tune's. With
    `save_artifact`, the trial's directory is uploaded at its end. MLflow lets no parameter change,
    so under population-based training `log_params_on_trial_end` logs the last config instead.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: dict[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        _mlflow()
        self.tracking_uri = tracking_uri and os.fspath(tracking_uri)
        self.registry_uri = registry_uri
        self.experiment_name = experiment_name
        self.tags = dict(tags or {})
        self.tracking_token = tracking_token
        self.should_save_artifact = save_artifact
        self.log_params_on_trial_end = log_params_on_trial_end
        self._experiment_id = ""
        self._runs: dict[str, str] = {}  # The run of each unfinished trial.
        self._is_restored = False

    @property
    def _client(self) -> Any:
        """It is not kept, because the callback is pickled. MLflow keeps its connections."""
        return _mlflow().MlflowClient(self.tracking_uri, self.registry_uri)

    def setup(self, *args: Any, **info: Any) -> None:
        _use_token(self.tracking_token)
        name = self.experiment_name or _named_in_environment() or info.get("name")
        known_id = None if self.experiment_name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_id = _find_experiment(self._client, known_id, name, create=True)

    def get_state(self) -> dict[str, Any]:
        """Empty, because the runs are found again by their tags."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        self._is_restored = True

    def log_trial_start(self, trial: Trial) -> None:
        self._run_of(trial)

    def _run_of(self, trial: Trial) -> str:
        if trial.trial_id not in self._runs:
            self._runs[trial.trial_id] = self._reopened_run(trial) or self._new_run(trial)
        return self._runs[trial.trial_id]

    def _reopened_run(self, trial: Trial) -> str | None:
        if not self._is_restored:
            return None
        query = f"tags.trial_key = '{_key_of(trial)}'"
        for run in self._client.search_runs([self._experiment_id], query, max_results=1):
            self._client.update_run(run.info.run_id, status="RUNNING")
            return str(run.info.run_id)
        return None

    def _new_run(self, trial: Trial) -> str:
        tags = {**self.tags, "trial_name": str(trial), "trial_key": _key_of(trial)}
        name = tags.get("mlflow.runName", str(trial))
        run_id = self._client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id
        if not self.log_params_on_trial_end:
            self._log_params(run_id, trial)
        return str(run_id)

    def _log_params(self, run_id: str, trial: Trial) -> None:
        logged = self._client.get_run(run_id).data.params  # A trial that is resumed ends twice.
        values = _named_for_mlflow(trial.config).items()
        params = [_mlflow().entities.Param(k, str(v)) for k, v in values if k not in logged]
        self._client.log_batch(run_id, params=params)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        step = int(result.get("timesteps_total") or result.get("training_iteration") or 0)
        now = int(time.time() * 1000)
        metrics = [
            _mlflow().entities.Metric(name, number, now, step)
            for name, value in _named_for_mlflow(result).items()
            if (number := as_float(value)) is not None
        ]
        self._client.log_batch(self._run_of(trial), metrics=metrics)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if trial.start_time is None:  # It was stopped before it ever ran.
            return
        run_id = self._run_of(trial)
        if self.log_params_on_trial_end:
            self._log_params(run_id, trial)
        if self.should_save_artifact:
            self._client.log_artifacts(run_id, trial.local_path)
        self._client.set_terminated(run_id, _status(failed))
        del self._runs[trial.trial_id]

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        while self._runs:  # These were interrupted.
            self._client.set_terminated(self._runs.popitem()[1], "KILLED")


def _use_token(token: str | None) -> None:
    if token:
        os.environ["MLFLOW_TRACKING_TOKEN"] = token  # MLflow takes it in no other way.


def _named_in_environment() -> str | None:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME")


def _find_experiment(
    client: Any, known_id: str | None, name: Any, create: bool, artifact_location: str | None = None
) -> str:
    refusal = _mlflow().exceptions.MlflowException
    if known_id:
        try:
            return str(client.get_experiment(known_id).experiment_id)
        except refusal as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
    if name and create and client.get_experiment_by_name(name) is None:
        try:
            client.create_experiment(name, artifact_location)
        except refusal as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another trial may have made it.
                raise
    if not name or (experiment := client.get_experiment_by_name(name)) is None:
        raise ValueError(
            f"An MLflow experiment with the id {known_id!r} or the name {name!r} does not exist. "
            "Name one that does, or pass experiment_name and create_experiment_if_not_exists=True."
        )
    return str(experiment.experiment_id)


def _named_for_mlflow(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flattened, with "_" for each character that would make MLflow refuse the whole batch."""
    return {re.sub(r"[^\w ./:-]", "_", str(name)): v for name, v in flatten(values).items()}


def _key_of(trial: Trial) -> str:
    """It names the trial's directory, which a restart changes, and is safe within a query."""
    return re.sub(r"[^\w.=,-]", "_", f"{trial.trial_id}.{trial.relative_logdir}")


def _status(failed: bool) -> str:
    return "FAILED" if failed else "FINISHED"
