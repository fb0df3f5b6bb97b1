"""What to say about an experiment's trials, whatever it is then drawn on."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from localray.core.text import harmless
from localray.training.nested import flatten, lookup
from localray.training.scores import as_float
from localray.tune.ranking import Ranking, last_reported

if TYPE_CHECKING:
    from localray.tune.trial import Trial

# The order in which trials get the table's rows: what is happening, then what went wrong.
_STATUSES = ("RUNNING", "ERROR", "PAUSED", "TERMINATED", "PENDING")
CLOCKS = {"training_iteration": "iter", "time_total_s": "time (s)"}
_ADDED_BY_TUNE = {
    *("config", "trial_id", "experiment_tag", "done", "checkpoint_dir_name", "should_checkpoint"),
    *("date", "timestamp", "hostname", "node_ip", "pid"),
    *("training_iteration", "iterations_since_restore"),
    *("time_total_s", "time_this_iter_s", "time_since_restore"),
}


@dataclass(frozen=True)
class Layout:
    """The columns map names to headings. Those that are None are inferred."""

    metric_columns: Mapping[str, str] | None = None
    parameter_columns: Mapping[str, str] | None = None
    max_rows: int | None = 20
    max_errors: int | None = 20
    max_width: int = 20
    inferred_metrics: int = 3
    best_first: bool = False
    names_fixed_parameters: bool = False


@dataclass
class Overview:
    finished: int
    total: int | None  # None if there is no end.
    status: str  # "3 running, 5 terminated"
    best: str | None
    headings: list[str]
    rows: list[list[str]]  # Each begins with the trial's name and status.
    precedence: list[int]  # The columns, in the order in which they deserve room.
    trials: list[Trial]  # One for each row.
    notes: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        count = self.finished if self.total is None else f"{self.finished}/{self.total}"
        return f"{count} trials finished ({self.status})"


def cell(value: Any, width: int | None = None) -> str:
    """Short, on one line, and with nothing in it that a terminal would act on."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    text = harmless(str(value))
    if width is None or len(text) <= width or isinstance(value, int):
        return text
    return text[: max(width - 3, 1)] + "..."


def parameter_names(trials: Iterable[Trial]) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial.evaluated_params))


def fixed_parameters(trials: Sequence[Trial]) -> dict[str, Any]:
    """The values in the config that the search did not choose, and that every trial has."""
    varied = parameter_names(trials)
    first, *others = [flatten(trial.config) for trial in trials] or [{}]
    return {
        str(name): value
        for name, value in first.items()
        if not any(f"{name}/".startswith(f"{each}/") for each in varied)
        and all(name in other and _is_same(other[name], value) for other in others)
    }


def _is_same(one: Any, other: Any) -> bool:
    """By their text, because arrays and many other objects cannot be compared."""
    return one is other or repr(one) == repr(other)


def numbers_in(result: Mapping[str, Any]) -> list[str]:
    """The names of the numbers that the trainable itself put in a result."""
    own = {key: item for key, item in result.items() if key not in _ADDED_BY_TUNE}
    return [str(name) for name, item in flatten(own).items() if as_float(item) is not None]


def metric_names(trials: Iterable[Trial]) -> list[str]:
    """The numbers that the trainable itself has reported, in any result."""
    names: dict[str, None] = {}
    for trial in trials:
        names |= dict.fromkeys(numbers_in(trial.last_result))
        names |= {str(name): None for name in trial.metric_analysis if name not in _ADDED_BY_TUNE}
    return list(names)


def parameter(trial: Trial, name: str) -> Any:
    """The value that gave the last result. A scheduler may have changed it, before or since."""
    value = lookup(trial.last_result.get("config") or trial.config, name)
    return trial.evaluated_params.get(name) if value is None else value


def describe(values: Iterable[tuple[str, Any]]) -> str:
    return ", ".join(f"{cell(name)}={cell(value, 40) or repr(value)}" for name, value in values)


def describe_parameters(trial: Trial) -> str:
    return describe((name, parameter(trial, name)) for name in trial.evaluated_params)


def summarise(
    trials: Sequence[Trial], total: int | None, metric: str | None, mode: str | None, layout: Layout
) -> Overview:
    counts = Counter(trial.status for trial in trials)
    if total is not None:
        total = max(total, len(trials))
        counts["PENDING"] += total - len(trials)
    ranking = Ranking(metric, mode) if metric and mode else None
    shown = _choose_rows(trials, ranking, layout)
    parameters = layout.parameter_columns
    if parameters is None:
        parameters = {name: name for name in parameter_names(shown)}
    metrics = layout.metric_columns
    if metrics is None:
        inferred = [name for name in metric_names(shown) if name != metric]
        own = ([metric] if metric else []) + inferred
        metrics = {name: name for name in own[: max(layout.inferred_metrics, 1)]} | CLOCKS
    overview = Overview(
        finished=counts["TERMINATED"] + counts["ERROR"],
        total=total,
        status=", ".join(f"{counts[s]} {s.lower()}" for s in _STATUSES if counts[s]) or "none yet",
        best=_describe_best(trials, ranking) if ranking else None,
        headings=["trial", "status", *map(cell, [*parameters.values(), *metrics.values()])],
        rows=[
            [cell(trial), trial.status]
            + [cell(parameter(trial, name), layout.max_width) for name in parameters]
            + [_metric_cell(trial, name, layout.max_width) for name in metrics]
            for trial in shown
        ],
        precedence=_column_precedence(len(parameters), list(metrics)),
        trials=shown,
    )
    if 0 < len(shown) < len(trials):
        overview.notes.append(f"... and {len(trials) - len(shown)} more")
    if layout.names_fixed_parameters and (fixed := fixed_parameters(trials)):
        overview.notes.append(f"Fixed: {describe(fixed.items())}")
    failed = (trial for trial in trials if trial.status == "ERROR")
    overview.notes += map(describe_failure, itertools.islice(failed, layout.max_errors))
    return overview


def _metric_cell(trial: Trial, name: str, width: int) -> str:
    value = lookup(trial.last_result, name)  # As it was reported, such as True in place of 1.
    if value is None:
        value = last_reported(trial, name)
    is_clock = name == "time_total_s" and isinstance(value, float)
    return f"{value:.2f}" if is_clock else cell(value, width)


def _column_precedence(parameters: int, metrics: list[str]) -> list[int]:
    """Name, status, the first metric and the iteration, and then from left to right."""
    first = 2 + parameters
    leading = [first + i for i, name in enumerate(metrics) if not i or name == "training_iteration"]
    return list(dict.fromkeys([0, 1, *leading, *range(first + len(metrics))]))


def describe_failure(trial: Trial) -> str:
    lines = (trial.error_text or "").strip().splitlines()
    reason = f": {cell(lines[-1], 200)} (see {cell(trial.error_file)})" if lines else ""
    return f"{cell(trial)} failed{reason}"


def _choose_rows(trials: Sequence[Trial], ranking: Ranking | None, layout: Layout) -> list[Trial]:
    room = len(trials) if layout.max_rows is None else layout.max_rows

    def precedence(index: int) -> tuple[int, float]:
        urgency = 0 if layout.best_first else _STATUSES.index(trials[index].status)
        merit = ranking.merit(trials[index]) if ranking else None
        return urgency, math.inf if merit is None else -merit

    chosen = heapq.nsmallest(room, range(len(trials)), key=precedence)
    return [trials[index] for index in (chosen if layout.best_first else sorted(chosen))]


def _describe_best(trials: Sequence[Trial], ranking: Ranking) -> str | None:
    if (best := ranking.best(trials)) is None:
        return None
    value = describe([(ranking.metric, last_reported(best, ranking.metric))])
    text = f"Best: {cell(best)} with {value}"
    if parameters := describe_parameters(best):
        text += f" at {parameters}"
    if best.status == "ERROR":
        text += f", but it crashed after iteration {best.last_result.get('training_iteration')}"
    return text
