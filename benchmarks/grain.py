"""Find the smallest task with which each engine still gets half the ideal speed-up."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import report
from benchmarks.curves import Curve, duration, half_way
from benchmarks.options import parse
from benchmarks.rounds import run_rounds
from benchmarks.workload import CPUS
from benchmarks.workloads.tasks import busy_tasks

MICROSECONDS = (3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grain", description=__doc__)
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="where to write figures for benchmarks.chart"
    )
    options, engines = parse(parser)
    rows = {
        size: replace(busy_tasks, title=f"Tasks of {duration(size)}", arguments=(size,))
        for size in MICROSECONDS
    }
    results = run_rounds(engines, list(rows.values()), options.rounds, options.scale)
    print(report.render(engines, list(rows.values()), results))
    if results.failures:
        return 1

    curves: dict[str, Curve] = {
        engine.label: [
            (size, median(results.samples[row.name, engine.name]) / CPUS)
            for size, row in rows.items()
        ]
        for engine in engines
    }
    lines = [[label, half_way(curve)] for label, curve in curves.items()]
    print()
    print(report.markdown_table([["Engine", "Smallest task at half the ideal speed-up"], *lines]))
    if options.save:
        options.save.write_text(json.dumps({"cpus": CPUS, "curves": curves}) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
