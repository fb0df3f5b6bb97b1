"""Line and scatter charts as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from localray.tune.progress.overview import cell

_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 18, 12, 44  # Margins around the plot, for the axes.
_MOST_LABELS = 8


@dataclass(frozen=True)
class Series:
    label: str  # Shown on hover.
    points: Sequence[tuple[Any, float]]
    style: str = ""  # A CSS class.


def is_plottable(value: Any) -> bool:
    # The limit leaves room to subtract any two, and is false of NaN.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


class _NumberAxis:
    """Logarithmic if the values are positive, and more evenly spread that way."""

    def __init__(self, values: Sequence[float], may_be_log: bool = True) -> None:
        low, high = min(values), max(values)
        middle = sorted(values)[len(values) // 2]
        self.is_log = may_be_log and 0 < 30 * low <= high and middle < high / 3
        self._whole = all(value % 1 == 0 for value in values)
        low, high = self._warp(low), self._warp(high)
        margin = (high - low) * 0.04 or abs(low) * 0.1 or 1
        self._low, self._span = low - margin, high - low + 2 * margin

    def _warp(self, value: float) -> float:
        return math.log10(value) if self.is_log else value

    def place(self, value: Any) -> float:
        """From 0 to 1."""
        return (self._warp(value) - self._low) / self._span

    def ticks(self) -> list[tuple[float, str]]:
        rough = max(self._span / 6, 1 if self.is_log or self._whole else 1e-300)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first, last = math.ceil(self._low / step), math.floor((self._low + self._span) / step)
        marks = [k * step for k in range(first, last + 1)]
        return [
            ((mark - self._low) / self._span, f"{10**mark if self.is_log else mark:.6g}")
            for mark in marks
        ]


class _CategoryAxis:
    is_log = False

    def __init__(self, values: Sequence[Any]) -> None:
        numbers = sorted(filter(is_plottable, values))
        labels = dict.fromkeys([*map(self._label, numbers), *sorted(map(self._label, values))])
        self._places = {label: (i + 0.5) / len(labels) for i, label in enumerate(labels)}

    @staticmethod
    def _label(value: Any) -> str:
        return "None" if value is None else cell(value)

    def place(self, value: Any) -> float:
        return self._places[self._label(value)]

    def ticks(self) -> list[tuple[float, str]]:
        labelled = list(self._places.items())[:: math.ceil(len(self._places) / _MOST_LABELS)]
        return [(place, cell(label, 48 // len(labelled))) for label, place in labelled]


def chart(series: Sequence[Series], x_name: str, y_name: str, *, lines: bool) -> str:
    """Later series are drawn over earlier ones. There must be at least one point."""
    width, height = (1000, 340) if lines else (400, 260)
    xs, ys = zip(*(point for one in series for point in one.points), strict=True)
    numeric = all(map(is_plottable, xs))
    x_axis = _NumberAxis(xs, may_be_log=not lines) if numeric else _CategoryAxis(xs)
    y_axis = _NumberAxis(ys)
    right, bottom = width - _RIGHT, height - _BOTTOM

    def across(place: float) -> str:
        return f"{_LEFT + place * (right - _LEFT):.1f}"

    def down(place: float) -> str:
        return f"{bottom - place * (bottom - _TOP):.1f}"

    parts = []
    for place, label in y_axis.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {down(place)}H{right}"/>')
        parts.append(_text(label, _LEFT - 6, down(place), 'text-anchor="end" dy="4"'))
    for place, label in x_axis.ticks():
        parts.append(f'<path class="grid" d="M{across(place)} {_TOP}V{bottom}"/>')
        parts.append(_text(label, across(place), bottom + 16, 'text-anchor="middle"'))
    name = 'text-anchor="middle" class="name"'
    parts.append(_text(_caption(x_name, 40, x_axis.is_log), across(0.5), height - 6, name))
    upright = f'{name} transform="translate(13 {down(0.5)}) rotate(-90)"'
    parts.append(_text(_caption(y_name, 20, y_axis.is_log), 0, 0, upright))
    for one in series:
        spots = [(across(x_axis.place(x)), down(y_axis.place(y))) for x, y in one.points]
        marks = f'<circle cx="{spots[-1][0]}" cy="{spots[-1][1]}" r="{2.5 if lines else 4}"/>'
        if lines:
            marks += f'<polyline points="{" ".join(map(",".join, spots))}"/>'
        parts.append(f'<g class="series {one.style}"><title>{escape(one.label)}</title>{marks}</g>')
    title = escape(cell(f"{y_name} against {x_name}"))
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">'
        f"{''.join(parts)}</svg>"
    )


def _caption(name: str, room: int, is_log: bool) -> str:
    return cell(name, room) + (" (log scale)" if is_log else "")


def _text(text: str, x: object, y: object, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
