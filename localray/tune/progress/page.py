"""An experiment as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from localray.training.nested import lookup
from localray.tune.progress.charts import Series, chart, is_plottable
from localray.tune.progress.drawing import html_table
from localray.tune.progress.overview import (
    Overview,
    cell,
    describe_parameters,
    fixed_parameters,
    parameter,
    parameter_names,
)
from localray.tune.ranking import last_reported

if TYPE_CHECKING:
    from localray.tune.trial import Trial

# A browser stays quick with these, and an eye sees no more.
_MOST_CURVES = 200
_MOST_POINTS_IN_A_CURVE = 300

_CSS = """
:root { color-scheme: light dark; --ink: #1c2430; --dim: #667085; --rule: #e3e7ed; --paper: #fff;
  --trial: #3b78c9; --best: #d9590b; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --dim: #98a2b3; --rule: #2c3440;
  --paper: #14181f; --trial: #6aa5f0; --best: #ff9c57; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.6rem; } h2 { margin: 2rem 0 0; font-size: 1.1rem; }
p { margin: .3rem 0; } .dim { color: var(--dim); }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1rem; }
svg { width: 100%; } svg text { fill: var(--dim); font-size: 12px; }
svg .name { fill: var(--ink); font-size: 13px; } .grid { stroke: var(--rule); }
.series { color: var(--trial); opacity: .5; } .best { color: var(--best); opacity: 1; }
.series circle { fill: currentColor; }
.series polyline { fill: none; stroke: currentColor; stroke-width: 1.3; }
.best polyline { stroke-width: 2.5; } .series:hover { color: var(--ink); opacity: 1; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13px; white-space: nowrap;
  font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid var(--rule); }
.fixed { width: auto; }
"""

History = Callable[["Trial"], Iterable[dict[str, Any]]]


def render_page(name: str, overview: Overview, metric: str | None, history: History) -> str:
    """`overview` has every trial, best first if it names a best one."""
    body = [f"<h1>{escape(cell(name))}</h1>", _remark(overview.headline)]
    if overview.best:
        body.append(f'<p class="best">{escape(overview.best)}</p>')
    if metric is not None:
        best = overview.trials[0] if overview.best else None
        body += _learning_curves(overview.trials, metric, best, history)
        body += _parameter_charts(overview.trials, metric, best)
    body += _fixed_table(overview.trials)
    body += ["<h2>Trials</h2>", f'<div class="scroll">{html_table(overview)}</div>']
    body += map(_remark, overview.notes)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(cell(name))}</title><style>{_CSS}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _remark(text: str) -> str:
    return f'<p class="dim">{escape(text)}</p>'


def _fixed_table(trials: Sequence[Trial]) -> list[str]:
    rows = "".join(
        f"<tr><th>{escape(cell(name))}</th><td>{escape(cell(str(value), 200))}</td></tr>"
        for name, value in fixed_parameters(trials).items()
    )
    table = f'<div class="scroll"><table class="fixed">{rows}</table></div>'
    return ["<h2>Fixed parameters</h2>", table] if rows else []


def _series(trial: Trial, points: Sequence[tuple[Any, float]], best: Trial | None) -> Series:
    label = f"{cell(trial)}: {cell(points[-1][1])}\n{describe_parameters(trial)}"
    return Series(label, points, "best" if trial is best else "")


def _learning_curves(
    trials: Sequence[Trial], metric: str, best: Trial | None, history: History
) -> list[str]:
    series = [
        _series(trial, points, best)
        for trial in reversed(trials[:_MOST_CURVES])
        if (points := _curve(history(trial), metric))
    ]
    if not series:
        return []
    which = "each trial" if len(trials) <= _MOST_CURVES else f"the table's first {_MOST_CURVES}"
    return [
        "<h2>Learning curves</h2>",
        _remark(f"{cell(metric)} of {which}. Point at one to see its parameters."),
        chart(series, "training_iteration", metric, lines=True),
    ]


def _curve(results: Iterable[dict[str, Any]], metric: str) -> list[tuple[Any, float]]:
    points: list[tuple[Any, float]] = []
    for result in results:
        step, value = result.get("training_iteration"), lookup(result, metric)
        if is_plottable(step) and is_plottable(value):
            while points and points[-1][0] >= step:  # It went back to a checkpoint.
                points.pop()
            points.append((step, value))
    stride = math.ceil(len(points) / _MOST_POINTS_IN_A_CURVE) or 1
    return points[:-1:stride] + points[-1:]


def _parameter_charts(trials: Sequence[Trial], metric: str, best: Trial | None) -> list[str]:
    values = [(trial, last_reported(trial, metric)) for trial in reversed(trials)]
    scored = [(trial, value) for trial, value in values if is_plottable(value)]
    panels = []
    for name in parameter_names(trial for trial, _ in reversed(scored)):
        series = [
            _series(trial, [(parameter(trial, name), value)], best)
            for trial, value in scored
            if name in trial.evaluated_params
        ]
        panels.append(chart(series, name, metric, lines=False))
    if not panels:
        return []
    return [
        "<h2>Parameters</h2>",
        _remark(f"The last {cell(metric)} of each trial, against each parameter."),
        f'<div class="panels">{"".join(panels)}</div>',
    ]
