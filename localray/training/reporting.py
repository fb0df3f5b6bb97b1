"""What the callbacks of the training libraries share: choosing metrics, and saving models.

Each callback hands in its results through `Reporter._report`, which works in a trial of Tune
and in a worker of Train.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from localray.core.optional import require
from localray.core.text import suggestion
from localray.filesystems import files
from localray.training import session
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_count

Metrics = dict[str, Any]
MetricNames = str | list[str] | Mapping[str, str] | None


class Reporter:
    """Reports the metrics that the user has named, with or without a file that holds the model."""

    def __init__(self, metrics: MetricNames, filename: str) -> None:
        if not isinstance(metrics, str | list | tuple | Mapping | None):
            raise TypeError(f"metrics must be a name, a list or a dict, but got {metrics!r}.")
        names = [metrics] if isinstance(metrics, str) else metrics or []
        # The library's name for each name to report. If this is empty, all are reported.
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._filename = filename

    def _selected(self, logged: Mapping[str, Any]) -> Metrics:
        if not self._names:
            return dict(logged)
        for name in self._names.values():
            if name not in logged:
                self._on_missing(f"No metric {name!r} was logged. {suggestion(name, logged)}")
        return {key: logged[name] for key, name in self._names.items() if name in logged}

    def _on_missing(self, message: str) -> None:
        raise KeyError(message)

    def _report_with_model(self, metrics: Metrics, save: Callable[[str], object]) -> None:
        """`save` writes the model to the path that it is given."""
        with files.scratch_directory() as directory:
            path = os.path.join(directory, self._filename)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            save(path)
            self._report(metrics, Checkpoint(directory))

    def _report(self, metrics: Metrics, checkpoint: Checkpoint | None = None) -> None:
        session.report(metrics, checkpoint=checkpoint)


class BoostingReporter(Reporter):
    """Reports after each round of boosting, and saves the model after some of them."""

    def __init__(
        self,
        metrics: MetricNames,
        filename: str,
        frequency: int,
        checkpoint_at_end: bool,
        results_postprocessing_fn: Callable[[Metrics], Metrics] | None,
    ) -> None:
        Reporter.__init__(self, metrics, filename)
        check_count("frequency", frequency, at_least=0)
        self._frequency = frequency
        self._checkpoint_at_end = checkpoint_at_end
        self._postprocess = results_postprocessing_fn

    def _metrics_of(self, logged: Mapping[str, Any]) -> Metrics:
        selected = self._selected(logged)
        return self._postprocess(selected) if self._postprocess else selected

    def _is_checkpoint_due(self, iteration: int) -> bool:
        """Iterations count from 0."""
        return self._frequency > 0 and (iteration + 1) % self._frequency == 0


def load_model(checkpoint: Checkpoint, filename: str, load: Callable[[str], Any]) -> Any:
    with checkpoint.as_directory() as directory:
        path = os.path.join(directory, filename)
        if not os.path.exists(path):
            raise FileNotFoundError(
                f"{checkpoint} has no {filename!r}, but has {sorted(os.listdir(directory))}. Pass "
                "the filename that the callback was given."
            )
        return load(path)


def import_lightning() -> Any:
    """Lightning comes under two names, and a trainer takes only callbacks of its own name."""
    uses_old_name = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    has_only_old_name = not importlib.util.find_spec("lightning")
    name = "pytorch_lightning" if uses_old_name or has_only_old_name else "lightning.pytorch"
    return require(name, "the integration with Lightning", package="lightning")
