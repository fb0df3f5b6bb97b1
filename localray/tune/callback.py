"""Hooks into a running experiment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localray.training.checkpoint import Checkpoint
    from localray.tune.trial import Trial


class Callback:
    """Override any of the hooks. They run in the driver and get their arguments by keyword.

    `iteration` counts the steps of the tuning loop. `trials` is every trial so far; do not
    change that list.
    """

    def setup(
        self,
        stop: Any = None,
        num_samples: int | None = None,
        total_num_samples: int | None = None,
        **info: Any,
    ) -> None:
        """Once, before the first step. `info` has the experiment's `name` and `path`."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Before each step of the tuning loop."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """After each step of the tuning loop."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """The trial starts running, for the first time or after a pause or a failure."""

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """The trial that has just started goes on from a checkpoint."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The trial has written a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """The trial has reported a result, which the searcher and scheduler have seen."""

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """The trial has finished or was stopped."""

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """The trial has failed and will be tried again."""

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """The trial has failed for good."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """The trial has written this checkpoint."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Once, when the run ends, however it ends."""

    def get_state(self) -> dict[str, Any] | None:
        """What to keep in the experiment's snapshots, or None."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` returned, when the experiment is restored."""
