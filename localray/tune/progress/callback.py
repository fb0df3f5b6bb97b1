"""Connects a reporter to an experiment."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from localray.core import hints
from localray.training import variables
from localray.tune.callback import Callback
from localray.tune.progress import overview
from localray.tune.progress.reporters import (
    CLIReporter,
    JupyterNotebookReporter,
    ProgressReporter,
    can_redraw,
    say,
)
from localray.tune.ranking import last_reported
from localray.util.progress_line import is_notebook

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class ProgressCallback(Callback):
    """`verbose` 0 is silent, 1 shows progress, and 2 also has a line for each result."""

    def __init__(
        self,
        reporter: ProgressReporter | None,
        *,
        verbose: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        total: int | None = None,
        name: str | None = None,
        path: str | None = None,
    ) -> None:
        if not isinstance(reporter, ProgressReporter | None):
            raise TypeError(f"progress_reporter must be a ProgressReporter, but got {reporter!r}.")
        self._verbose = 1 if verbose is None else verbose
        # A log cannot be redrawn, so there each trial gets a line in place of a row.
        self._in_log = reporter is None and not is_notebook() and not can_redraw()
        if reporter is not None:
            self._reporter = reporter
        elif is_notebook():
            self._reporter = JupyterNotebookReporter(max_report_frequency=1)
        elif can_redraw():
            self._reporter = CLIReporter()
        else:
            self._reporter = CLIReporter(max_report_frequency=30, print_intermediate_tables=False)
        self._metric = metric
        self._path = path
        self._prints_errors = variables.is_on("TUNE_PRINT_ALL_TRIAL_ERRORS", True)
        _set_up(
            self._reporter,
            name,
            start_time=time.time(),
            total_samples=total,
            metric=metric,
            mode=mode,
        )

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._verbose and self._reporter.should_report(trials):
            self._reporter.report(trials, False)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        if self._verbose >= 2:
            step = result.get("training_iteration")
            numbers = self._numbers(trial, overview.numbers_in(result))
            say(f"Trial {overview.cell(trial)} reported result {step}: {numbers}")

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if self._verbose and self._in_log:
            steps = trial.last_result.get("training_iteration", 0)
            parameters = overview.describe_parameters(trial)
            numbers = self._numbers(trial, overview.metric_names([trial]))
            say(
                f"Trial {overview.cell(trial)} finished at iteration {steps}: {numbers}"
                + (f" at {parameters}" if parameters else "")
            )

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if self._verbose and self._in_log and self._prints_errors:
            say(f"Trial {overview.describe_failure(trial)}")

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        if self._verbose:
            self._reporter.report(trials, True)
            if self._path:
                say(f"Results are in {overview.cell(self._path)}")

    def _numbers(self, trial: Trial, names: list[str]) -> str:
        first = sorted(names, key=lambda name: name != self._metric)[:5]
        values = ((name, last_reported(trial, name)) for name in first)
        return overview.describe(values) or "no metrics"


def _set_up(reporter: ProgressReporter, name: str | None, **arguments: Any) -> None:
    """Ray passes these by keyword, but a reporter may have its own names for them."""
    try:
        hints.signature(reporter.setup).bind(**arguments, name=name)
    except TypeError:
        reporter.setup(*arguments.values(), name=name)
    else:
        reporter.setup(**arguments, name=name)
