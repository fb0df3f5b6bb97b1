"""Strikes a busy cluster with one fault after another, and stops at the first finding.

A seed fixes the sequence of faults and the programs, but not the moments at which they meet.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests import leaks
from tests.chaos import faults
from tests.chaos.rig import Finding, Rig
from tests.support import wait_until

_FAULTS_BETWEEN_RESTS = 10
_DISK_SIZE = "256m"
_MOUNT = f'mount -t tmpfs -o size={_DISK_SIZE} none "$0" && exec "$@"'


def parse_arguments():
    by_name = {fault.__name__: fault for fault in faults.WEIGHTS}
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=20, help="how many (default: 20)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument(
        "--only", nargs="+", choices=by_name, metavar="FAULT", help="these, in turn"
    )
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)  # Set in the namespace.
    arguments = parser.parse_args()
    arguments.only = [by_name[name] for name in arguments.only or ()]
    return arguments


def with_private_disk(disk):
    """The prefix of a command that sees a small file system there. None if that cannot be had."""
    for flags in ("--mount", "-rm") if shutil.which("unshare") else ():
        prefix = ["unshare", flags, "sh", "-c", _MOUNT, disk]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def plan(arguments, may_fill_disk):
    weights = dict(faults.WEIGHTS)
    kinds = arguments.only or list(weights)
    if not may_fill_disk and faults.fill_disk in kinds:
        print("Leaving out fill_disk, which needs a mount namespace.")
        kinds = [kind for kind in kinds if kind is not faults.fill_disk]
    if arguments.only or not kinds:
        return (kinds * arguments.faults)[: arguments.faults]
    rng = random.Random(arguments.seed)
    return rng.choices(kinds, [weights[kind] for kind in kinds], k=arguments.faults)


def run(arguments, directory):
    disk, started = directory / "disk", time.monotonic()
    os.environ.update({"RAY_TMPDIR": str(directory), leaks.MARK: str(directory)})
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
    sequence = plan(arguments, may_fill_disk=disk.is_mount())
    check = leaks.LeakCheck(str(directory), directory)
    rig = Rig(directory, disk, random.Random(arguments.seed))
    try:
        rig.start()
        for number, fault in enumerate(sequence, 1):
            print(f"{time.monotonic() - started:7.1f} s {number:4} {fault.__name__}", flush=True)
            time.sleep(rig.rng.uniform(0, 0.1))
            fault(rig)
            rig.tally[fault.__name__] += 1
            rig.replenish()
            rig.check_progress()
            if number % _FAULTS_BETWEEN_RESTS == 0 or number == len(sequence):
                rig.check_at_rest()
    finally:
        rig.stop()
        for name, count in sorted(rig.tally.items()):
            print(f"{count:10,} {name}")
    try:
        wait_until(lambda: not (check.leftovers() or any(disk.iterdir())), "nothing is left")
    except AssertionError:
        raise Finding(f"Left after the end: {[*check.leftovers(), *disk.iterdir()]}") from None
    for log in directory.glob("session_*/logs/runtime.log"):
        if "Traceback" in (text := log.read_text()):
            raise Finding(f"Control or a daemon has raised an error:\n{text[-4000:]}")
    print(f"{len(sequence)} faults with seed {arguments.seed}: no wrong answer, hang or leak.")


def main():
    arguments = parse_arguments()
    directory = arguments.directory
    if directory is None:
        directory = Path(tempfile.mkdtemp(prefix="chaos", dir="/tmp"))
        (directory / "disk").mkdir()
        if prefix := with_private_disk(directory / "disk"):
            command = [sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--directory", directory]
            status = subprocess.call([*prefix, *command, "--seed", str(arguments.seed)])
            if status == 0:
                shutil.rmtree(directory)
            return status
    try:
        run(arguments, directory)
    except Exception:
        traceback.print_exc()
        print(f"The seed was {arguments.seed}. The logs are in {directory}.", file=sys.stderr)
        return 1
    if arguments.directory is None:
        shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
