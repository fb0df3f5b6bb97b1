"""Strikes a busy cluster with one fault after another, and stops at the first finding.

A seed fixes the sequence of faults and the programs, but not the moments at which they meet.
"""

import argparse
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests import leaks
from tests.chaos import drills, faults, links, shortages
from tests.chaos.rig import Finding, Rig
from tests.chaos.workloads import STORAGE
from tests.hosts.lab import has_namespaces
from tests.support import wait_until

_WEIGHTS = faults.WEIGHTS | shortages.WEIGHTS | drills.WEIGHTS | links.WEIGHTS
_NEED_DISKS = (shortages.fill_disk, shortages.fill_log_disk)
_FAULTS_BETWEEN_RESTS = 10
_MOUNT = (
    'mount -t tmpfs -o size=256m none "$0/disk" && '
    'mount -t tmpfs -o size=32m none "$0/temp" && exec "$@"'
)
# It ends with its parent, however that ends.
_NEIGHBOUR = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**6))"


def parse_arguments():
    by_name = {fault.__name__: fault for fault in _WEIGHTS}
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=20, help="how many (default: 20)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument(
        "--only", nargs="+", choices=by_name, metavar="FAULT", help="these, in turn: %(choices)s"
    )
    parser.add_argument(
        "--hosts", action="store_true", help="give each node a network namespace, and cut links"
    )
    parser.add_argument(
        "--neighbour", action="store_true", help="run beside a process that keeps a core busy"
    )
    parser.add_argument(
        "--core", action="store_true", help="leave out the programs of Data, Train, Serve and Jobs"
    )
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)  # Set in the namespace.
    arguments = parser.parse_args()
    arguments.only = [by_name[name] for name in arguments.only or ()]
    if not arguments.hosts and links.WEIGHTS.keys() & arguments.only:
        parser.error("There are no links to cut without --hosts.")
    if arguments.hosts and not has_namespaces():
        parser.error("--hosts needs `ip`, `tc` and the privilege to make network namespaces.")
    return arguments


def with_private_disks(directory):
    """The prefix of a command that sees two small file systems. None if that cannot be had."""
    for flags in ("--mount", "-rm") if shutil.which("unshare") else ():
        prefix = ["unshare", flags, "sh", "-c", _MOUNT, directory]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


@contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR, str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.kill()


def plan(arguments, has_disks):
    kinds = arguments.only or [k for k in _WEIGHTS if arguments.hosts or k not in links.WEIGHTS]
    if not has_disks and set(kinds) & set(_NEED_DISKS):
        print("Leaving out the faults that fill a disk, which need a mount namespace.")
        kinds = [kind for kind in kinds if kind not in _NEED_DISKS]
    if arguments.only or not kinds:
        return (kinds * arguments.faults)[: arguments.faults]
    rng = random.Random(arguments.seed)
    return rng.choices(kinds, [_WEIGHTS[kind] for kind in kinds], k=arguments.faults)


def prepare_environment(rig):
    """For the processes that start from now on."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.update({"RAY_TMPDIR": str(rig.temp), leaks.MARK: str(rig.directory)})
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
    (storage := rig.directory / "storage").mkdir()
    os.environ.update({STORAGE: str(storage), "LOCALRAY_JOB_HISTORY": str(storage / "jobs.sqlite")})


def strike(rig, sequence):
    started = time.monotonic()
    for number, fault in enumerate(sequence, 1):
        print(f"{time.monotonic() - started:7.1f} s {number:4} {fault.__name__}", flush=True)
        time.sleep(rig.rng.uniform(0, 0.1))
        fault(rig)
        rig.tally[fault.__name__] += 1
        rig.replenish()
        rig.check_progress()
        if number % _FAULTS_BETWEEN_RESTS == 0 or number == len(sequence):
            rig.check_at_rest()


def run(arguments, directory):
    check = leaks.LeakCheck(str(directory), directory / "temp")
    rig = Rig(directory, random.Random(arguments.seed), arguments.hosts, not arguments.core)
    sequence = plan(arguments, has_disks=rig.disk.is_mount())
    prepare_environment(rig)
    try:
        rig.start()
        strike(rig, sequence)
    finally:
        for name, count in sorted(rig.tally.items()):
            print(f"{count:10,} {name}")
        rig.stop()

    def leftovers():
        return [*check.leftovers(), *rig.disk.glob("localray-*")]

    try:
        wait_until(lambda: not leftovers(), "nothing is left")
    except AssertionError:
        raise Finding(f"Left after the end: {leftovers()}") from None
    for log in directory.glob("session_*/logs/runtime.log"):
        if "Traceback" in (text := log.read_text()):
            raise Finding(f"Control or a daemon has raised an error:\n{text[-4000:]}")
    print(f"{len(sequence)} faults with seed {arguments.seed}: no wrong answer, hang or leak.")


def main():
    arguments = parse_arguments()
    directory = arguments.directory
    if directory is None:
        directory = Path(tempfile.mkdtemp(prefix="chaos", dir="/tmp"))
        for disk in ("disk", "temp"):
            (directory / disk).mkdir()
        if prefix := with_private_disks(directory):
            command = [sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--directory", directory]
            status = subprocess.call([*prefix, *command, "--seed", str(arguments.seed)])
            if status == 0:
                shutil.rmtree(directory)
            return status
    try:
        with busy_neighbour() if arguments.neighbour else nullcontext():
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
