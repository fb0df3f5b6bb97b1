"""Keep localray under a mixed load, and say whether each of its processes stays flat."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from statistics import median_low
from typing import NamedTuple

import psutil

from benchmarks.engines import ENGINES
from benchmarks.options import positive
from benchmarks.processes import Processes
from benchmarks.report import markdown_table
from benchmarks.session import EngineError, Session
from benchmarks.workloads.mixed import mixed_cycle
from benchmarks.workloads.mixed_libraries import library_cycle

TOTAL = "All processes"
ROLES = ("driver", "control", "node daemon", "template", "worker or warm template")  # By descent.


class Usage(NamedTuple):
    megabytes: float
    descriptors: float
    threads: float


# Less than this is noise: the allocator takes memory in steps, and spare workers come and go.
SLACK, RELATIVE_SLACK = Usage(megabytes=1, descriptors=2, threads=0), 0.05


def sample(processes: Processes) -> dict[str, Usage]:
    """Each process's own memory. The total is PSS, so that it counts the object store too."""
    found, usages, total_megabytes = processes.find(), {}, 0.0
    for process in sorted(found, key=lambda process: process.pid):
        with suppress(psutil.NoSuchProcess):
            role = ROLES[min(len(found.intersection(process.parents())), len(ROLES) - 1)]
            memory = process.memory_full_info()
            usages[f"{role} ({process.pid})"] = Usage(
                (memory.rss - memory.shared) / 1e6, process.num_fds(), process.num_threads()
            )
            total_megabytes += memory.pss / 1e6
    _, descriptors, threads = map(sum, zip(*usages.values(), strict=True))
    return usages | {TOTAL: Usage(total_megabytes, descriptors, threads)}


def judge(history: Sequence[Usage]) -> tuple[list[str], list[str]]:
    """Each figure's median in each third, and which grew. The first third may fill caches."""
    third = len(history) // 3
    cells, growing = [], []
    for name, slack, series in zip(Usage._fields, SLACK, zip(*history, strict=True), strict=True):
        early, middle, late = map(
            median_low, (series[:third], series[third:-third], series[-third:])
        )
        cells.append(f"{early:.0f}, {middle:.0f}, {late:.0f}")
        if late > middle * (1 + RELATIVE_SLACK) + slack:
            growing.append(name)
    return cells, growing


def soak(
    seconds: float, pause: float, scale: float, has_libraries: bool = True
) -> dict[str, list[Usage]]:
    """The usage of every process after each cycle of the load, when it is at rest."""
    histories: dict[str, list[Usage]] = defaultdict(list)
    with closing(Session(ENGINES["localray"], None, scale)) as session:
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(histories[TOTAL]) < 3:
            session.measure(mixed_cycle)
            if has_libraries:
                session.measure(library_cycle)
            time.sleep(pause)
            for name, usage in sample(session.idle_processes()).items():
                histories[name].append(usage)
    return histories


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=positive, default=20, help="default: 20")
    parser.add_argument(
        "--pause", type=positive, default=0, metavar="SECONDS", help="rest after each cycle"
    )
    parser.add_argument(
        "--scale", type=positive, default=0.5, help="factor on a cycle's work (default: 0.5)"
    )
    parser.add_argument("--core", action="store_true", help="leave out Data, Train, Serve and Jobs")
    options = parser.parse_args()
    try:
        histories = soak(60 * options.minutes, options.pause, options.scale, not options.core)
    except EngineError as error:
        print(error, file=sys.stderr)
        return 1

    cycles = len(histories[TOTAL])
    lasting = {name: past for name, past in histories.items() if len(past) >= max(3, cycles / 2)}
    verdicts = {name: judge(history) for name, history in lasting.items()}
    lines = [
        [name, *cells, f"**grew**: {', '.join(growing)}" if growing else "flat"]
        for name, (cells, growing) in verdicts.items()
    ]
    print(markdown_table([["Process", "MB", "Descriptors", "Threads", "Result"], *lines]))
    print(
        f"\nMedians of each third of {cycles} cycles in {options.minutes:g} minutes. "
        f"{len(histories) - len(lasting)} short-lived processes count only towards the total."
    )
    return 1 if any(growing for _, growing in verdicts.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
