"""Writes metrics in version 0.0.4 of Prometheus's text format, under the names that Ray gives."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from localray.util.state.samples import Sample

MEDIA_TYPE = "text/plain; version=0.0.4"

_IN_HELP = str.maketrans({"\\": r"\\", "\n": r"\n"})
_IN_LABEL = _IN_HELP | str.maketrans({'"': r"\""})


def render(samples: Iterable[Sample]) -> str:
    lines = []
    for name, group in groupby(sorted(samples, key=_name), _name):
        first, *others = group
        lines.append(f"# HELP {name} {first.description.translate(_IN_HELP)}")
        lines.append(f"# TYPE {name} {first.kind}")
        # Prometheus drops a repeated series, as from two counters that differ in their description.
        values: dict[str, float] = {}
        for sample in (first, *others):
            for series, value in _series(name, sample):
                values[series] = value + (0 if sample.kind == "gauge" else values.get(series, 0))
        lines += (f"{series} {_number(value)}" for series, value in values.items())
    return "".join(f"{line}\n" for line in lines)


def _name(sample: Sample) -> str:
    if sample.kind == "counter":
        return f"ray_{sample.name.removesuffix('_total')}_total"
    return f"ray_{sample.name}"


def _series(name: str, sample: Sample) -> Iterator[tuple[str, float]]:
    tags = {**sample.tags, "WorkerId": sample.worker_id} if sample.worker_id else sample.tags
    labels = ",".join(f'{key}="{value.translate(_IN_LABEL)}"' for key, value in tags.items())
    if not sample.buckets:
        yield f"{name}{{{labels}}}", sample.value
        return
    for boundary, count in sample.buckets.items():
        yield f'{name}_bucket{{{labels},le="{_number(boundary)}"}}', count
    yield f"{name}_sum{{{labels}}}", sample.value
    yield f"{name}_count{{{labels}}}", sample.buckets[math.inf]


def _number(value: float) -> str:
    text = repr(value)
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text, text)
