"""What `Tuner.fit` returns."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any, overload

from localray.filesystems.location import Location
from localray.tune.analysis.experiment_analysis import ExperimentAnalysis
from localray.tune.analysis.result import Result, result_of
from localray.tune.trial import Trial


class ResultGrid:
    """A Result for each trial, in the order in which the trials were created."""

    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        self._experiment_analysis = experiment_analysis
        self._trials = experiment_analysis.trials
        self._results = [result_of(trial) for trial in self._trials]

    @property
    def experiment_path(self) -> str:
        """The experiment's directory or URI, which `Tuner.restore` takes."""
        return self._experiment_analysis.experiment_path

    @property
    def filesystem(self) -> Any:
        """The file system that `experiment_path` is within, or None if it is a URI."""
        return Location(
            self.experiment_path, self._experiment_analysis._filesystem
        ).public_filesystem

    @property
    def errors(self) -> list[BaseException]:
        """The exception of each trial that failed."""
        return [result.error for result in self._results if result.error is not None]

    @property
    def num_errors(self) -> int:
        return sum(trial.status == Trial.ERROR for trial in self._trials)

    @property
    def num_terminated(self) -> int:
        """How many trials ended without an error."""
        return sum(trial.status == Trial.TERMINATED for trial in self._trials)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """`scope` says which of a trial's values counts: "all" means its best.

        The others are "last", "avg", "last-5-avg" and "last-10-avg".
        """
        if len(self._results) == 1:
            return self._results[0]
        best = self._experiment_analysis._best(metric, mode, scope, filter_nan_and_inf)
        return self._results[self._trials.index(best)]

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> Any:
        """A row for each trial: its last result, or its best by the given metric and mode."""
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __repr__(self) -> str:
        results = textwrap.indent(",\n".join(map(repr, self._results)), "  ")
        return f"ResultGrid<[\n{results}\n]>"
