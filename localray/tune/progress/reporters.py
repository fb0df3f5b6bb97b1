"""Reporters, which decide when to show the trials, and where."""

from __future__ import annotations

import dataclasses
import datetime
import importlib.util
import math
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from localray.core.optional import require
from localray.training.checks import check_count, check_metric, check_mode, check_number
from localray.tune.progress import drawing
from localray.tune.progress.overview import CLOCKS, Layout, Overview, cell, summarise
from localray.tune.saving import Rebuildable

if TYPE_CHECKING:
    from localray.tune.trial import Trial

Columns = Sequence[str] | Mapping[str, str] | None

# A report looks at every trial. However many there are, that takes this share of the time at most.
_DRAWING_SHARE = 0.02


class ProgressReporter(Rebuildable):
    """Subclass this with `should_report` and `report`."""

    def setup(
        self,
        start_time: float | None = None,
        total_samples: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Hear about the experiment before it starts."""

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        """Whether to call `report` now. `done` is true at the end of the experiment."""
        raise NotImplementedError(f"{type(self).__name__} must define should_report().")

    def report(self, trials: list[Trial], done: bool, *sys_info: str) -> None:
        """Show the trials."""
        raise NotImplementedError(f"{type(self).__name__} must define report().")


def _headings(name: str, columns: Columns) -> dict[str, str] | None:
    if isinstance(columns, str):
        raise TypeError(f"{name} must be a list or a dict of names, but got {columns!r}.")
    if not columns:
        return None
    return dict(columns) if isinstance(columns, Mapping) else {key: key for key in columns}


class _TableReporter(ProgressReporter):
    # Ray's usual columns, which programs copy and add their own to.
    DEFAULT_COLUMNS: ClassVar[dict[str, str]] = {
        "mean_accuracy": "acc",
        "mean_loss": "loss",
        "training_iteration": "iter",
        "time_total_s": "total time (s)",
        "timesteps_total": "ts",
        "episode_reward_mean": "reward",
    }

    def __init__(
        self,
        *,
        metric_columns: Columns = None,
        parameter_columns: Columns = None,
        total_samples: int | None = None,
        max_progress_rows: int = 20,
        max_error_rows: int = 20,
        max_column_length: int = 20,
        max_report_frequency: float = 5,
        infer_limit: int = 3,
        print_intermediate_tables: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
        sort_by_metric: bool = False,
    ) -> None:
        check_metric(metric)
        check_mode(mode)
        check_count("max_progress_rows", max_progress_rows, at_least=0)
        check_count("max_error_rows", max_error_rows, at_least=0)
        check_count("max_column_length", max_column_length, at_least=1)
        check_number("max_report_frequency", max_report_frequency, at_least=0)
        self._layout = Layout(
            _headings("metric_columns", metric_columns),
            _headings("parameter_columns", parameter_columns),
            max_progress_rows,
            max_error_rows,
            max_column_length,
            infer_limit,
            sort_by_metric,
        )
        self._total = total_samples
        self._interval = max_report_frequency
        self._intermediate_tables = print_intermediate_tables
        self._metric = metric
        self._mode = mode
        self._name = "Tune"
        self._start_time = time.time()
        self._reported_at = -math.inf
        self._cost = 0.0

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        """Show this metric too, under the heading `representation` if that is given."""
        columns = {**(self._layout.metric_columns or CLOCKS), metric: representation or metric}
        self._layout = dataclasses.replace(self._layout, metric_columns=columns)
        self._arguments[1]["metric_columns"] = columns

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        """Show this parameter, under the heading `representation` if that is given."""
        columns = {**(self._layout.parameter_columns or {}), parameter: representation or parameter}
        self._layout = dataclasses.replace(self._layout, parameter_columns=columns)
        self._arguments[1]["parameter_columns"] = columns

    def setup(
        self,
        start_time: float | None = None,
        total_samples: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.set_start_time(start_time)
        self.set_total_samples(total_samples)
        self.set_search_properties(metric, mode)
        self._name = kwargs.get("name") or self._name

    def set_start_time(self, timestamp: float | None = None) -> None:
        """Count the elapsed time from then, or from now."""
        self._start_time = timestamp or time.time()

    def set_total_samples(self, total_samples: int | None) -> None:
        """Say how many trials there will be."""
        self._total = total_samples

    def set_search_properties(self, metric: str | None, mode: str | None) -> bool:
        """Rank by these, unless the reporter has its own. Returns whether it took all given."""
        has_own = (self._metric and metric) or (self._mode and mode)
        self._metric = self._metric or metric
        self._mode = self._mode or mode
        return not has_own

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        pause = max(self._pause(), self._cost / _DRAWING_SHARE)
        return done or time.monotonic() - self._reported_at >= pause

    def report(self, trials: list[Trial], done: bool, *sys_info: str) -> None:
        began = time.thread_time()
        overview = summarise(trials, self._total, self._metric, self._mode, self._fitted(done))
        elapsed = datetime.timedelta(seconds=round(time.time() - self._start_time))
        self._show(overview, f"{cell(self._name)} [{elapsed}]", done)
        # The first report pays for imports, which says nothing about the next.
        self._cost = time.thread_time() - began if self._reported_at > -math.inf else 0
        self._reported_at = time.monotonic()

    def _pause(self) -> float:
        return self._interval

    def _fitted(self, done: bool) -> Layout:
        if done or self._intermediate_tables is not False:
            return self._layout
        return dataclasses.replace(self._layout, max_rows=0, max_errors=0)

    def _show(self, overview: Overview, title: str, done: bool) -> None:
        raise NotImplementedError


def can_redraw() -> bool:
    """Without rich, a terminal is treated as a log."""
    if sys.stdout is None or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return False
    return importlib.util.find_spec("rich") is not None


class CLIReporter(_TableReporter):
    """In a terminal, keeps a table up to date. Elsewhere, prints one now and then.

    That is at most every `max_report_frequency` seconds.
    """

    _live: Any = None

    def _pause(self) -> float:
        return self._interval if self._live is None else min(self._interval, 0.25)

    def _fitted(self, done: bool) -> Layout:
        layout = super()._fitted(done)
        if done or not can_redraw():
            return layout
        # What scrolls off the screen cannot be redrawn.
        room = max(shutil.get_terminal_size().lines - 12, 1)
        return dataclasses.replace(layout, max_rows=min(layout.max_rows or 0, room), max_errors=1)

    def _show(self, overview: Overview, title: str, done: bool) -> None:
        if self._live is None and not can_redraw():
            say(drawing.as_text(overview, title))
            return
        if self._live is None:
            from rich.console import Console
            from rich.live import Live

            # What the driver and the trials print appears above the table.
            self._live = Live(console=Console(file=sys.stdout), auto_refresh=False)
            self._live.start()
        self._live.update(
            drawing.as_rich(overview, title, self._live.console.width), refresh=not done
        )
        if done:
            self._live.stop()
            self._live = None


class JupyterNotebookReporter(_TableReporter):
    """Keeps an HTML table up to date in a notebook cell, or without `overwrite` adds new ones."""

    def __init__(self, *, overwrite: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self._overwrite = overwrite
        self._handle: Any = None

    def _show(self, overview: Overview, title: str, done: bool) -> None:
        display = require("IPython.display", "JupyterNotebookReporter")
        bundle = {
            "text/html": drawing.as_html(overview, title),
            "text/plain": drawing.as_text(overview, title),
        }
        if self._overwrite and self._handle is not None:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display.display(bundle, raw=True, display_id=True)
        if done:
            self._handle = None


def say(text: str) -> None:
    """Print, whatever the stream's encoding. An experiment outlives the reader of its output."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        pass
