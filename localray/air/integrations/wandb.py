"""Logs trials to Weights & Biases, from the driver or from within each trial."""

from __future__ import annotations

import numbers
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localray.core.optional import require
from localray.training import session
from localray.training.checks import check_number
from localray.training.nested import flatten, without_config
from localray.training.scores import as_float
from localray.tune.logger.callbacks import LoggerCallback

if TYPE_CHECKING:
    from localray.tune.trial import Trial

__all__ = ["WandbLoggerCallback", "setup_wandb"]

WANDB_ENV_VAR = "WANDB_API_KEY"
WANDB_PROJECT_ENV_VAR = "WANDB_PROJECT_NAME"
WANDB_GROUP_ENV_VAR = "WANDB_GROUP_NAME"


def _wandb() -> Any:
    return require("wandb", "logging to Weights & Biases")


def setup_wandb(
    config: dict[str, Any] | None = None,
    api_key: str | None = None,
    api_key_file: str | None = None,
    rank_zero_only: bool = True,
    **kwargs: Any,
) -> Any:
    """Start a W&B run in this process with `config`, and return it. `kwargs` go to `wandb.init`.

    In a trial, the run has the trial's id and name, is in a group named after the experiment, and
    ends with the trial. `rank_zero_only` has no effect in Tune.
    """
    wandb, trial = _wandb(), session.current()
    _use_key(api_key, api_key_file)
    options = {
        "project": os.environ.get(WANDB_PROJECT_ENV_VAR),
        "group": os.environ.get(WANDB_GROUP_ENV_VAR) or (trial and trial.context.experiment_name),
        "id": trial and trial.context.trial_id,
        "name": trial and trial.context.trial_name,
        # W&B would keep the directory of the first trial that this process has run.
        "dir": os.environ.get("WANDB_DIR") or (trial and trial.context.trial_dir),
        "resume": "allow" if trial and trial.checkpoint else None,
        "reinit": "finish_previous",
        "config": config,
    }
    run = wandb.init(**{**options, **kwargs})
    if trial:
        trial.on_end.append(lambda failed: run.finish(exit_code=int(failed)))
    return run


class WandbLoggerCallback(LoggerCallback):
    """Logs each trial as a W&B run of `project`, by default in a group named after the experiment.

    `excludes` names metrics and parameters to leave out. `log_config` keeps the run's config up to
    date, for schedulers that change it. `upload_checkpoints`, or its older name `save_checkpoints`,
    logs each checkpoint as an artifact. A run has `upload_timeout` seconds to finish its uploads.

    An array with 3 dimensions is logged as an image, one with 4 as several, and one with 5 as a
    video, with `image_kwargs` or `video_kwargs`. Other arguments go to `wandb.init`.
    """

    # These results describe the run, so they go into its config.
    AUTO_CONFIG_KEYS = (
        *("trial_id", "experiment_tag", "node_ip", "experiment_id"),
        *("hostname", "pid", "date"),
    )
    _NEVER_LOGGED = ("done", "should_checkpoint")

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: list[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        save_checkpoints: bool = False,
        upload_timeout: float = 1800,
        video_kwargs: dict[str, Any] | None = None,
        image_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _wandb()
        check_number("upload_timeout", upload_timeout, above=0)
        self.project, self.group = project, group
        self.api_key_file, self.api_key = api_key_file, api_key
        self.excludes = [excludes] if isinstance(excludes, str) else list(excludes or ())
        self.log_config = log_config
        self.upload_checkpoints = upload_checkpoints or save_checkpoints
        self.kwargs = kwargs
        self._upload_timeout = upload_timeout
        self._video_kwargs, self._image_kwargs = video_kwargs or {}, image_kwargs or {}
        self._experiment_name: str | None = None
        self._runs: dict[str, Any] = {}  # Of the unfinished trials.
        # A run takes seconds to finish, for which the other trials should not wait.
        self._finisher: ThreadPoolExecutor | None = None
        self._finishing: list[Future[None]] = []

    def setup(self, *args: Any, **info: Any) -> None:
        _use_key(self.api_key, self.api_key_file)
        self.project = self.project or os.environ.get(WANDB_PROJECT_ENV_VAR)
        if not self.project:
            raise ValueError(
                f"WandbLoggerCallback needs a project. Pass it, or set {WANDB_PROJECT_ENV_VAR}."
            )
        self._experiment_name = info.get("name")

    def log_trial_start(self, trial: Trial) -> None:
        self._run_of(trial)

    def _run_of(self, trial: Trial) -> Any:
        if trial.trial_id not in self._runs:
            self._runs[trial.trial_id] = self._start_run(trial)
        return self._runs[trial.trial_id]

    def _start_run(self, trial: Trial) -> Any:
        options = {
            "project": self.project,
            "group": self.group or os.environ.get(WANDB_GROUP_ENV_VAR) or self._experiment_name,
            "id": trial.trial_id,
            "name": str(trial),
            "dir": os.environ.get("WANDB_DIR") or trial.local_path,
            "resume": "allow" if trial.last_result else None,
            "config": self._included(trial.config),
            **self.kwargs,
        }
        given = options.pop("settings", None) or {}
        given = given if isinstance(given, dict) else given.model_dump(exclude_unset=True)
        # What the driver prints is about all trials, and belongs to no one run.
        settings = {"console": "off", "finish_timeout": self._upload_timeout, **given}
        return _wandb().init(**{**options, "settings": settings, "reinit": "create_new"})

    def _included(self, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        return {
            key: self._included(value, f"{prefix}{key}/") if type(value) is dict else value
            for key, value in values.items()
            if f"{prefix}{key}" not in self.excludes
        }

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        run, flat = self._run_of(trial), flatten(self._included(without_config(result)))
        about_run = {name: flat.pop(name) for name in self.AUTO_CONFIG_KEYS if name in flat}
        if self.log_config:
            about_run |= self._included(trial.config)
        run.config.update(about_run, allow_val_change=True)
        values = {str(k): self._loggable(v) for k, v in flat.items() if k not in self._NEVER_LOGGED}
        run.log({name: value for name, value in values.items() if value is not None})

    def _loggable(self, value: Any) -> Any:
        """None for what W&B cannot show."""
        wandb = _wandb()
        if isinstance(value, numbers.Real | str | wandb.sdk.data_types.base_types.wb_value.WBValue):
            return value
        if isinstance(value, list | tuple):
            items = [self._loggable(item) for item in value]
            return None if any(item is None for item in items) else items
        match getattr(value, "ndim", 0):
            case 1 | 2:
                return value
            case 3:
                return wandb.Image(value, **self._image_kwargs)
            case 4:
                return [wandb.Image(image, **self._image_kwargs) for image in value]
            case 5:
                return wandb.Video(value, **self._video_kwargs)
        return as_float(value)

    def log_trial_save(self, trial: Trial) -> None:
        if not self.upload_checkpoints or trial.checkpoint is None:
            return
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", f"checkpoint_{trial}")
        artifact = _wandb().Artifact(name, type="model")
        with trial.checkpoint.as_directory() as directory:
            artifact.add_dir(directory)  # This copies it, so Tune may delete it before the upload.
        self._run_of(trial).log_artifact(artifact)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if run := self._runs.pop(trial.trial_id, None):
            self._finish(run, failed)

    def _finish(self, run: Any, failed: bool) -> None:
        self._finisher = self._finisher or ThreadPoolExecutor(8, "localray-wandb")
        self._finishing = [f for f in self._finishing if not f.done() or f.exception()]
        self._finishing.append(self._finisher.submit(run.finish, exit_code=int(failed)))

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        while self._runs:  # These were interrupted.
            self._finish(self._runs.popitem()[1], failed=True)
        finisher, finishing = self._finisher, self._finishing
        self._finisher, self._finishing = None, []
        if finisher:
            finisher.shutdown()
        for future in finishing:
            future.result()


def _use_key(api_key: str | None, api_key_file: str | None) -> None:
    """Without either, W&B looks for a key in its usual places."""
    if api_key and api_key_file:
        raise ValueError("Both `api_key` and `api_key_file` are set. Pass only one.")
    if api_key_file:
        words = Path(api_key_file).expanduser().read_text(encoding="utf-8-sig").split()
        if not words:
            raise ValueError(f"The api_key_file {api_key_file} is empty.")
        api_key = words[0]
    if api_key:
        os.environ[WANDB_ENV_VAR] = api_key
