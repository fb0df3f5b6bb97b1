"""Faults that kill, freeze or interrupt processes. Each leaves the rig able to recover."""

import signal
import time
from contextlib import suppress

import psutil

from localray.protocol import messages as m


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
    rig.cluster.remove_node(rig.take_node(), allow_graceful=False)


def kill_two_nodes(rig):
    kill_node(rig)
    time.sleep(rig.rng.uniform(0, 0.1))  # In the midst of the recovery.
    kill_node(rig)


def remove_node(rig):
    rig.cluster.remove_node(rig.take_node())


def kill_daemon_or_template(rig):
    """The rest of the node must notice, and end itself."""
    node = rig.take_node()
    daemon = psutil.Process(node.pid)
    rig.rng.choice([daemon, *daemon.children()[:1]]).kill()
    rig.bury(node)


def pause_node(rig):
    node = rig.rng.choice([rig.head, *rig.nodes])
    node.freeze()
    _linger(rig)
    node.resume()


def freeze_node(rig):
    """Until it is given up. It then wakes, and must end itself."""
    node = rig.take_node()
    node.freeze()
    rig.ask(m.AwaitNode(bytes.fromhex(node.node_id), dead=True))
    _linger(rig)
    node.resume()
    rig.bury(node)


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
        for driver in rig.working_drivers():
            driver.process.send_signal(signal.SIGINT)
        time.sleep(rig.rng.uniform(0, 0.05))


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
}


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
