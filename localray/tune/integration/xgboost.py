"""Reports the progress of XGBoost to Tune."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from localray.core.optional import require
from localray.training.checkpoint import Checkpoint
from localray.training.reporting import BoostingReporter, MetricNames, Metrics, load_model

__all__ = ["TuneReportCheckpointCallback"]

_xgboost = require("xgboost", "Tune's XGBoost callback")

if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = _xgboost.callback.TrainingCallback


class TuneReportCheckpointCallback(BoostingReporter, _Callback):
    """Reports each round's evaluation, under names such as "valid-logloss".

    `metrics` lists those to report, or maps new names to them. `results_postprocessing_fn` may then
    change the dict; under `xgboost.cv` its values are (mean, deviation) pairs. The model is saved
    as `filename` every `frequency` rounds. With `checkpoint_at_end`, one more report saves the
    final model.
    """

    CHECKPOINT_NAME = "model.ubj"

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Callable[[Metrics], Metrics] | None = None,
    ) -> None:
        super().__init__(metrics, filename, frequency, checkpoint_at_end, results_postprocessing_fn)
        self._unsaved: Metrics | None = None  # The latest metrics, unless a model went with them.

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        """The `Booster` in a checkpoint that this callback has reported."""
        return load_model(checkpoint, filename, lambda path: _xgboost.Booster(model_file=path))

    def after_iteration(self, model: Any, epoch: int, evals_log: dict[str, Any]) -> bool:
        """XGBoost calls this after each round."""
        logged = {
            f"{data}-{name}": values[-1]
            for data, history in evals_log.items()
            for name, values in history.items()
        }
        metrics = self._metrics_of(logged)
        if self._is_checkpoint_due(epoch) and _can_save(model):
            self._unsaved = None
            self._report_with_model(metrics, model.save_model)
        else:
            self._unsaved = metrics
            self._report(metrics)
        return False

    def after_training(self, model: Any) -> Any:
        """XGBoost calls this once, also after it has stopped early."""
        metrics, self._unsaved = self._unsaved, None
        if self._checkpoint_at_end and metrics is not None and _can_save(model):
            self._report_with_model(metrics, model.save_model)
        return model


def _can_save(model: Any) -> bool:
    """Cross-validation has no one model."""
    return hasattr(model, "save_model")
