"""Lets a trial that calls a trainer's `fit` hear of its reports."""

from __future__ import annotations

from typing import Any

from localray.train.callback import TrainRunContext, UserCallback
from localray.training import session
from localray.training.checkpoint import Checkpoint

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Reports rank 0's metrics to the trial. A checkpoint is not copied, but its path is added."""

    def __init__(self) -> None:
        if (trial := session.current()) is None or trial.on_report is None:
            raise RuntimeError(
                "TuneReportCallback must be used in a Tune session. Make it in the function that "
                "the Tuner runs."
            )
        self._report = trial.on_report

    def after_report(
        self,
        run_context: TrainRunContext,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> None:
        """Hand the round to Tune, which ends the run here if it stops the trial."""
        path = {CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {}
        self._report({**metrics[0], **path}, None)
