"""Code of the user's that runs in the driver while workers train."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from localray.train.backend import BackendConfig
from localray.train.config import ScalingConfig
from localray.training.checkpoint import Checkpoint
from localray.tune import RunConfig


@dataclass(frozen=True)
class TrainRunContext:
    """The settings of a run. `run_config` has its name, also where none was given."""

    run_id: str
    run_config: RunConfig
    train_loop_config: dict[str, Any] | None
    scaling_config: ScalingConfig
    backend_config: BackendConfig

    def get_run_config(self) -> RunConfig:
        return self.run_config

    @property
    def _callbacks(self) -> list[Any]:
        return self.run_config.callbacks or []


class UserCallback:
    """Subclass it, and list instances in `RunConfig(callbacks=...)`. An error ends the run."""

    def after_report(
        self,
        run_context: TrainRunContext,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> None:
        """Called for each round of reports, with the metrics by rank: {} where a rank had none."""

    def after_exception(
        self, run_context: TrainRunContext, worker_exceptions: dict[int, Exception]
    ) -> None:
        """Called whenever the workers have failed, whether or not they will start again."""
