"""Run a range of seeds, or replay one with its trace."""

import argparse
import sys
import time

from tests.simulation import seams, world


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, nargs="?", help="run this many, from that seed on")
    options = parser.parse_args()
    with seams.installed():
        if options.count is None:
            world.run(options.seed, trace=print)
            return 0
        failed = steps = 0
        for seed in range(options.seed, options.seed + options.count):
            try:
                steps += world.run(seed)
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {error!r}"[:200], flush=True)
    print(f"{options.count} seeds, {failed} failed, {steps} steps, {time.process_time():.1f} s CPU")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
