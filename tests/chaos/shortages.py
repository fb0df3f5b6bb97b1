"""Faults that make something run out. The cluster must live, and recover once there is room."""

import errno
import io
import math
import os
import time
from contextlib import contextmanager, redirect_stdout, suppress

import psutil

import localray as ray
from localray.exceptions import OutOfDiskError
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.chaos.rig import HANG, STORE
from tests.chaos.workloads import NO_DESCRIPTORS, NO_DISK, content, expect, shared

_PIECE = 2**20
_LINE, _LINES = "x" * 1000, 6000  # More than a job's output may be ahead of its console.


def fill_store(rig):
    """With objects that are in use, so that all others must go to disk."""
    with _full_store(rig):
        rig.check_progress()


def fill_disk(rig):
    """And a store, so that there is nowhere left."""
    with _excusing(rig, NO_DISK), _full_store(rig), _full_disk(rig.disk):
        rig.check_progress()


def fill_log_disk(rig):
    """Tasks that print still finish, and their output still shows."""
    console = io.StringIO()
    with _excusing(rig, NO_DISK), _full_disk(rig.logs), redirect_stdout(console):
        ray.get(_talk.remote(), timeout=HANG)
        rig.wait_until(lambda: console.getvalue().count(_LINE) == _LINES, "all output has shown")
        rig.check_progress()


def limit_control(rig):
    _limit_descriptors(rig, [rig.control])


def limit_daemon(rig):
    daemon = psutil.Process(rig.rng.choice([rig.head, *rig.nodes]).pid)
    _limit_descriptors(rig, [rig.rng.choice([daemon, daemon, *daemon.children()[:1]])])


def limit_workers(rig):
    _limit_descriptors(rig, rig.wait_until(rig.busy_workers, "a worker is busy"))


def limit_driver(rig):
    _limit_descriptors(rig, [rig.rng.choice(rig.working_drivers()).process])


WEIGHTS = {
    fill_store: 1,
    fill_disk: 1,
    fill_log_disk: 0.5,
    limit_control: 1,
    limit_daemon: 1,
    limit_workers: 1,
    limit_driver: 1,
}


@ray.remote(num_cpus=0)
class Hoarder:
    def hoard(self):
        self._views = []
        with suppress(OutOfDiskError):
            for seed in range(STORE // _PIECE + 1):
                self._views.append(ray.get(ray.put(shared(content(seed, _PIECE - 4096)))))

    def check(self):
        for seed, view in enumerate(self._views):
            expect(bytes(view), content(seed, _PIECE - 4096))


@ray.remote
def _talk():
    for _ in range(_LINES):
        print(_LINE)


@contextmanager
def _excusing(rig, shortage):
    """A program that has started by the end of this may fail, if its error names the shortage."""
    rig.shortage_ends[shortage] = math.inf
    yield
    rig.shortage_ends[shortage] = time.monotonic()


@contextmanager
def _full_store(rig):
    place = NodeAffinitySchedulingStrategy(rig.rng.choice([rig.head, *rig.nodes]).node_id, False)
    hoarder = Hoarder.options(scheduling_strategy=place).remote()
    ray.get(hoarder.hoard.remote(), timeout=HANG)
    yield
    ray.get(hoarder.check.remote(), timeout=HANG)
    ray.kill(hoarder)


@contextmanager
def _full_disk(disk):
    assert disk.is_mount(), "only a small disk of our own may be filled"
    filler = disk / "filler"
    try:
        with filler.open("wb", 0) as file:
            while True:
                file.write(bytes(_PIECE))
    except OSError as error:
        expect(error.errno, errno.ENOSPC)
    try:
        yield
    finally:
        filler.unlink()


def _limit_descriptors(rig, processes):
    """Each may open a few more, or none. A killed worker makes the others need some."""
    limits = {}
    with _excusing(rig, NO_DESCRIPTORS):
        workers = rig.wait_until(rig.busy_workers, "a worker is busy")
        for process in processes:
            spare = rig.rng.choice([0, 0, 1, 3])
            with suppress(psutil.Error, FileNotFoundError):
                limits[process] = _, hard = process.rlimit(psutil.RLIMIT_NOFILE)
                process.rlimit(psutil.RLIMIT_NOFILE, (_first_free(process) + spare, hard))
        with suppress(psutil.NoSuchProcess):
            rig.rng.choice(workers).kill()
        time.sleep(rig.rng.uniform(0.3, 4.5))  # Sometimes until newcomers are refused.
        for process, limit in limits.items():
            _restore(process, limit)


def _restore(process, limit):
    """Its children too: a template that was forked meanwhile would starve workers for ever."""
    with suppress(psutil.Error):
        process.rlimit(psutil.RLIMIT_NOFILE, limit)
        for child in process.children():
            _restore(child, limit)


def _first_free(process):
    """The limit is on the number that a descriptor gets, and not on how many there are."""
    taken = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
    return min(set(range(len(taken) + 1)) - taken)
