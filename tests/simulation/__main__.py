"""Run a range of seeds, or replay one with its trace."""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from localray.core.system import usable_cpus
from tests.simulation import seams, world

_BATCH = 50
_BATCHES_A_PROCESS = 20  # It is then replaced, since what outlives a seed is never collected.

_installation = ExitStack()


def run_batch(seeds):
    """Returns how many failed, and how many steps the others took."""
    failed = steps = 0
    for seed in seeds:
        try:
            steps += world.run(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}"[:200], flush=True)
    return failed, steps


def install_for_good():
    _installation.enter_context(seams.installed())


def run_all(seeds, processes):
    started, outcomes, context = time.monotonic(), [], multiprocessing.get_context("fork")
    for share in split(split(seeds, _BATCH), processes * _BATCHES_A_PROCESS):
        with ProcessPoolExecutor(processes, context, install_for_good) as pool:
            outcomes += pool.map(run_batch, share)
    failed, steps = (sum(outcome[column] for outcome in outcomes) for column in (0, 1))
    seconds, cpu = time.monotonic() - started, sum(os.times()[:4])
    print(f"{len(seeds)} seeds, {failed} failed, {steps} steps, {seconds:.0f} s, {cpu:.1f} s CPU")
    return failed


def split(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, nargs="?", help="run this many, from that seed on")
    parser.add_argument("--processes", type=int, default=usable_cpus(), help="one for each core")
    options = parser.parse_args()
    if options.count is None:
        with seams.installed():
            world.run(options.seed, trace=print)
        return 0
    return bool(run_all(range(options.seed, options.seed + options.count), options.processes))


if __name__ == "__main__":
    sys.exit(main())
