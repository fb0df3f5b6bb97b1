"""Run the same workloads on localray and its installed peers, and print a Markdown table."""

import argparse
import math
import shutil
import sys

from benchmarks import report, sandbox
from benchmarks.engines import ENGINES, Engine
from benchmarks.rounds import run_rounds
from benchmarks.workloads import load_workloads


def main() -> int:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--ray-python",
        metavar="PATH",
        help="interpreter of a venv with Ray and no extras, which slow its start "
        "(default: this one, if it has Ray)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=workloads,
        default=[name for name, workload in workloads.items() if not workload.on_request],
        metavar="WORKLOAD",
        help="any of: %(choices)s (default: all but those that need Tune or scikit-learn)",
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: all installed")
    parser.add_argument("--rounds", type=int, default=3, help="starts of each engine (default: 3)")
    parser.add_argument(
        "--scale",
        type=float,
        default=1.0,
        help="factor on counts, sizes and durations; the targets are meant for 1 (the default)",
    )
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    try:
        engines = choose_engines(options.engines, options.ray_python)
    except LookupError as error:
        parser.error(str(error))

    if not sandbox.network_namespace():
        print("No network namespace is permitted: peers use the host's network.", file=sys.stderr)
    chosen = [workload for name, workload in workloads.items() if name in options.only]
    results = run_rounds(engines, chosen, options.rounds, options.scale)
    print(report.render(engines, chosen, results))
    return 1 if results.failures else 0


def choose_engines(names: list[str] | None, ray_python: str | None) -> list[Engine]:
    """The engines that were asked for, which must be installed, or else all that are."""
    engines = dict(ENGINES)
    if ray_python:
        if not (python := shutil.which(ray_python)):
            raise LookupError(f"--ray-python: {ray_python} is not an executable")
        engines["ray"] = engines["ray"].on(python)

    chosen = []
    for name, engine in engines.items():
        if names and name not in names:
            continue
        if engine.is_installed():
            chosen.append(engine)
        elif names or (name == "ray" and ray_python):
            raise LookupError(f"{engine.python} cannot find {engine.library}: install it there")
        else:
            print(f"Leaving out {engine.label}, which is not installed.", file=sys.stderr)
    return chosen


if __name__ == "__main__":
    sys.exit(main())
