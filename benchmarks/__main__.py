"""Run the same workloads on localray and its installed peers, and print a Markdown table."""

import argparse
import os
import sys
import tempfile

from benchmarks import data_files, report
from benchmarks.options import parse
from benchmarks.rounds import run_rounds
from benchmarks.workloads import SUITES, load_workloads


def main() -> int:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["core"],
        metavar="NAME",
        help=f"suites ({', '.join(SUITES)}) or single workloads (default: core)",
    )
    parser.add_argument("--list", action="store_true", help="name the workloads of each suite")
    options, engines = parse(parser)
    if options.list:
        for suite in SUITES:
            for name, workload in load_workloads([suite]).items():
                print(f"{suite:<11}{name:<28}{workload.title}")
        return 0

    chosen = {}
    for name in options.names:
        if name in SUITES:
            chosen.update(load_workloads([name]))
        elif name in workloads:
            chosen[name] = workloads[name]
        else:
            parser.error(f"{name} is neither a suite nor a workload: --list names them")
    rows = list(chosen.values())
    with tempfile.TemporaryDirectory() as directory:
        os.environ.setdefault(data_files.DIRECTORY, directory)
        results = run_rounds(engines, rows, options.rounds, options.scale)
    print(report.render(engines, rows, results))
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
