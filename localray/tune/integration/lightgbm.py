"""Reports the progress of LightGBM to Tune."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from localray.core.optional import require
from localray.training.checkpoint import Checkpoint
from localray.training.reporting import BoostingReporter, MetricNames, Metrics, load_model

__all__ = ["TuneReportCheckpointCallback"]

_lightgbm = require("lightgbm", "Tune's LightGBM callback")


class TuneReportCheckpointCallback(BoostingReporter):
    """Reports each round's evaluation, under names such as "valid-l2".

    Under `lightgbm.cv` the names end in "-mean" and "-stdv". `metrics` lists those to report, or
    maps new names to them. `results_postprocessing_fn` may then change the dict. The model is saved
    as `filename` every `frequency` rounds and, with `checkpoint_at_end`, in the last planned round.
    LightGBM tells no callback that it has stopped early, so with early stopping set `frequency`.
    """

    CHECKPOINT_NAME = "model.txt"

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Callable[[Metrics], Metrics] | None = None,
    ) -> None:
        super().__init__(metrics, filename, frequency, checkpoint_at_end, results_postprocessing_fn)

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        """The `Booster` in a checkpoint that this callback has reported."""
        return load_model(checkpoint, filename, lambda path: _lightgbm.Booster(model_file=path))

    def __call__(self, env: Any) -> None:
        """LightGBM calls this after each round."""
        logged = {}
        for data, name, value, _, *deviation in env.evaluation_result_list or ():
            if deviation and deviation[0] is not None:
                logged[f"{data}-{name}-mean"], logged[f"{data}-{name}-stdv"] = value, deviation[0]
            else:
                logged[f"{data}-{name}"] = value
        metrics = self._metrics_of(logged)
        is_last = env.iteration == env.end_iteration - 1
        if self._is_checkpoint_due(env.iteration) or (is_last and self._checkpoint_at_end):
            self._report_with_model(metrics, env.model.save_model)
        else:
            self._report(metrics)
