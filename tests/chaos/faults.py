"""Each fault strikes a running rig, lasts a moment, and leaves the rig able to recover."""

import errno
import math
import signal
import time
from contextlib import contextmanager, suppress

import psutil

import localray as ray
from localray.core.system import session_members
from localray.exceptions import OutOfDiskError
from localray.protocol import messages as m
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.chaos.rig import STORE
from tests.chaos.workloads import content, expect, shared
from tests.support import is_running

_PIECE = 2**20


def kill_worker(rig):
    while not _signal(_busy_worker(rig), signal.SIGKILL):
        pass


def kill_all_workers(rig):
    for worker in rig.wait_until(rig.busy_workers, "a worker is busy"):
        _signal(worker, signal.SIGKILL)


def freeze_worker(rig):
    """Nothing watches for a frozen worker, so it is woken or killed in the end."""
    while not _signal(worker := _busy_worker(rig), signal.SIGSTOP):
        pass
    _linger(rig)
    _signal(worker, rig.rng.choice([signal.SIGCONT, signal.SIGKILL]))


def kill_node(rig):
    rig.cluster.remove_node(_take_node(rig), allow_graceful=False)


def kill_two_nodes(rig):
    kill_node(rig)
    time.sleep(rig.rng.uniform(0, 0.1))  # In the midst of the recovery.
    kill_node(rig)


def remove_node(rig):
    rig.cluster.remove_node(_take_node(rig))


def kill_daemon_or_template(rig):
    """The rest of the node must notice, and end itself."""
    node = _take_node(rig)
    daemon = psutil.Process(node.pid)
    rig.rng.choice([daemon, *daemon.children()[:1]]).kill()
    _bury(rig, node)


def pause_node(rig):
    node = rig.rng.choice([rig.head, *rig.nodes])
    node.freeze()
    _linger(rig)
    node.resume()


def freeze_node(rig):
    """Until it is given up. It then wakes, and must end itself."""
    node = _take_node(rig)
    node.freeze()
    rig.ask(m.AwaitNode(bytes.fromhex(node.node_id), dead=True))
    _linger(rig)
    node.resume()
    _bury(rig, node)


def pause_control(rig):
    rig.control.suspend()
    _linger(rig)
    rig.control.resume()


def kill_driver(rig):
    rig.drivers.pop(rig.rng.randrange(len(rig.drivers))).end()


def freeze_driver(rig):
    """Something dies meanwhile, so that it wakes to old news."""
    driver = rig.rng.choice(rig.drivers).process
    driver.suspend()
    rig.rng.choice([kill_worker, kill_node, _linger])(rig)
    driver.resume()


def interrupt_drivers(rig):
    for _ in range(5):
        for driver in rig.drivers:
            driver.process.send_signal(signal.SIGINT)
        time.sleep(rig.rng.uniform(0, 0.05))


def fill_store(rig):
    """With objects that are in use, so that all others must go to disk."""
    with _full_store(rig):
        rig.check_progress()


def fill_disk(rig):
    """And a store, so that there is nowhere left."""
    filler, rig.disk_was_full = rig.disk / "filler", math.inf
    with _full_store(rig):
        try:
            with filler.open("wb", 0) as file:
                while True:
                    file.write(bytes(_PIECE))
        except OSError as error:
            expect(error.errno, errno.ENOSPC)
        rig.check_progress()
        filler.unlink()
    rig.disk_was_full = time.monotonic()


WEIGHTS = {
    kill_worker: 5,
    kill_all_workers: 2,
    freeze_worker: 2,
    kill_node: 3,
    kill_two_nodes: 1,
    remove_node: 1,
    kill_daemon_or_template: 1,
    pause_node: 1,
    freeze_node: 0.5,
    pause_control: 1,
    kill_driver: 1.5,
    freeze_driver: 2,
    interrupt_drivers: 3,
    fill_store: 1,
    fill_disk: 1,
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


@contextmanager
def _full_store(rig):
    place = NodeAffinitySchedulingStrategy(rig.rng.choice([rig.head, *rig.nodes]).node_id, False)
    hoarder = Hoarder.options(scheduling_strategy=place).remote()
    ray.get(hoarder.hoard.remote(), timeout=60)
    yield
    ray.get(hoarder.check.remote(), timeout=60)
    ray.kill(hoarder)


def _linger(rig):
    time.sleep(rig.rng.uniform(0.02, 0.5))


def _busy_worker(rig):
    workers = rig.wait_until(rig.busy_workers, "a worker is busy")
    return workers[int(rig.rng.random() * len(workers))]  # One draw, however many there are.


def _signal(process, number):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)
        return True
    return False


def _take_node(rig):
    return rig.nodes.pop(rig.rng.randrange(len(rig.nodes)))


def _bury(rig, node):
    def has_ended():
        return not any(map(is_running, session_members(node.pid)))

    rig.wait_until(has_ended, "the node has ended itself")
    rig.cluster.remove_node(node, allow_graceful=False)
