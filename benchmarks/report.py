"""Turn samples into a Markdown table."""

import math
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.engines import ENGINES, Engine
from benchmarks.rounds import Results
from benchmarks.workload import Workload


def render(engines: Sequence[Engine], workloads: Sequence[Workload], results: Results) -> str:
    columns = {
        engine.name: engine.label
        for engine in engines
        if any(engine.name not in workload.skip for workload in workloads)
    }
    if any(workload.reference for workload in workloads):
        columns["reference"] = "Reference"
    lines = [["Workload", "Unit", *columns.values()]]
    for workload in workloads:
        row = Row(workload, results)
        figures = [row.cell(column) for column in columns]
        lines.append([workload.title, workload.unit, *figures])
    legend = (
        f"Medians ± half the range; rounds: {results.rounds}, scale: {results.scale:g}. "
        "In brackets, how many times better localray is."
    )
    notes = [
        f"Skipped {workload.name} on {engine.label}, whose interpreter lacks {workload.needs}."
        for workload in workloads
        for engine in engines
        if (workload.name, engine.name) in results.skipped
    ]
    notes += [
        f"Skipped {workload.name} on {reference.label}, which needs {', '.join(reference.needs)}."
        for workload in workloads
        if (reference := workload.reference) and (workload.name, "reference") in results.skipped
    ]
    return "\n".join([markdown_table(lines), "", legend, *notes, describe_machine(results)])


@dataclass(frozen=True)
class Row:
    workload: Workload
    results: Results

    def samples(self, column: str) -> list[float]:
        """An engine that failed in any round has none: its other rounds prove nothing."""
        key = self.workload.name, column
        return [] if key in self.results.failures else self.results.samples.get(key, [])

    def advantage(self, peer: str) -> float | None:
        """How many times better localray is than `peer`, if both were measured."""
        ours, theirs = self.samples("localray"), self.samples(peer)
        if not (ours and theirs):
            return None
        more, less = (ours, theirs) if self.workload.higher_is_better else (theirs, ours)
        return median(more) / median(less) if median(less) else math.inf

    def cell(self, column: str) -> str:
        if (self.workload.name, column) in self.results.failures:
            return "failed"
        if (self.workload.name, column) in self.results.skipped:
            return "skipped"
        if not (samples := self.samples(column)):
            return "-"
        text = number(median(samples))
        if median(samples) and max(samples) > min(samples):
            text += f" ±{(max(samples) - min(samples)) / 2 / median(samples):.0%}"
        advantage = self.advantage(column)
        if column != "localray" and advantage and math.isfinite(advantage):
            text += f" ({number(advantage)}x)"
        if column == "reference" and self.workload.reference:
            text = f"{self.workload.reference.label}: {text}"
        return text


def number(value: float) -> str:
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def markdown_table(lines: list[list[str]]) -> str:
    """The first line is the header. Cells are padded, so that a terminal shows a table too."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *body = lines
    rule = ["-" * width for width in widths]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (header, rule, *body)
    )


def describe_machine(results: Results) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    software = [
        f"Python {platform.python_version()}",
        f"numpy {np.__version__}",
        *(f"{ENGINES[name].label} {version}" for name, version in results.versions.items()),
    ]
    return (
        f"{os.cpu_count()} CPUs ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()} {platform.release()}; {', '.join(software)}."
    )
