"""However a driver or a part of the runtime ends, nothing is left and nobody hangs."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import localray as ray
from localray.exceptions import RayError
from tests import leaks
from tests.support import PATIENCE, start_driver, wait_for_exit, wait_until

BUSY_DRIVER = """
    import os, signal, subprocess, sys, threading, time
    import numpy as np
    import localray as ray

    @ray.remote
    def spin():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"])
        os.mkdir("spinning")
        sum(range(10**15))  # Never lets go of the GIL.

    @ray.remote(lifetime="detached")
    class Spiller:
        def churn(self):
            kept = []
            while True:
                kept = [*kept[-8:], ray.put(np.ones(2**17))]

    ray.init(num_cpus=2, object_store_memory=2**22)
    held = [ray.put(np.ones(2**17)) for _ in range(8)]
    refs = [spin.remote(), Spiller.remote().churn.remote()]
    while not os.path.exists("spinning"):
        time.sleep(0.005)
    print("busy", flush=True)
    exec(input())
"""


def spill_files(temp):
    return [name for _, _, names in os.walk(temp) for name in names if len(name) == 40]


def mapped_segments(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/memfd:localray" in line or "/dev/shm/" in line}


def remains(check):
    return leaks.marked_processes(check.mark) + list(check.temp.iterdir())


@pytest.fixture
def busy_driver(tmp_path, leak_check):
    """A driver whose tasks spin and spill, and which then runs the line that it is sent."""
    with start_driver(tmp_path, BUSY_DRIVER, start_new_session=True) as driver:
        try:
            assert driver.stdout.readline() == "busy\n", driver.stderr.read()
            assert spill_files(leak_check.temp)
            segments = mapped_segments(driver.pid)
            assert segments
            yield driver
        finally:
            driver.kill()
    assert not any(map(os.path.exists, segments))


def send_signal(process, number):
    try:
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return


def tell(driver, line):
    print(line, file=driver.stdin, flush=True)


def test_nothing_is_left_when_shutdown_returns(busy_driver, leak_check):
    tell(busy_driver, "ray.shutdown(); print('done', flush=True); input()")

    assert busy_driver.stdout.readline() == "done\n"
    assert remains(leak_check) == [psutil.Process(busy_driver.pid)]


@pytest.mark.parametrize(("line", "status"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_nothing_is_left_when_the_driver_has_exited(busy_driver, leak_check, line, status):
    tell(busy_driver, line)

    assert busy_driver.wait(PATIENCE) == status
    assert not remains(leak_check)
    assert "localray" not in busy_driver.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_is_left_after_a_signal_to_the_drivers_group(busy_driver, leak_check, number):
    tell(busy_driver, "print('waiting', flush=True); ray.get(refs)")
    busy_driver.stdout.readline()

    os.killpg(busy_driver.pid, number)

    assert busy_driver.wait(PATIENCE) == -number
    wait_until(lambda: not remains(leak_check), "nothing is left")


def test_nothing_is_left_when_every_process_gets_sigterm(busy_driver, leak_check):
    for process in leaks.marked_processes(leak_check.mark):
        send_signal(process, signal.SIGTERM)

    busy_driver.wait(PATIENCE)
    wait_until(lambda: not remains(leak_check), "nothing is left")


def test_a_forked_child_does_not_keep_a_killed_drivers_runtime(busy_driver, leak_check):
    tell(busy_driver, "os.fork() or print(os.getpid(), flush=True); time.sleep(1000)")
    child = psutil.Process(int(busy_driver.stdout.readline()))

    busy_driver.kill()

    wait_until(lambda: remains(leak_check) == [child], "only the child is left")
    child.kill()


def test_the_next_init_sweeps_what_a_crash_of_every_process_left(busy_driver, leak_check):
    processes = leaks.marked_processes(leak_check.mark)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none can tidy up after another.
        for process in processes:
            send_signal(process, number)
    for process in processes:
        wait_for_exit(process.pid)
    leftovers = list(leak_check.temp.iterdir())
    assert leftovers

    ray.init()

    wait_until(lambda: not any(path.exists() for path in leftovers), "the leftovers are gone")


def test_a_sweep_spares_a_runtime_that_is_in_use(busy_driver):
    ray.init()
    ray.shutdown()

    tell(busy_driver, "print(sum(array.sum() for array in ray.get(held)))")
    assert float(busy_driver.stdout.readline()) == 8 * 2**17


@ray.remote
class Sleeper:
    def ancestors(self):
        return [process.pid for process in psutil.Process().parents()]

    def sleep(self):
        time.sleep(1000)


@pytest.mark.parametrize("part", ["template", "daemon", "control"])
@pytest.mark.init(object_store_memory=2**20)
def test_the_death_of_a_part_of_the_runtime_is_an_error(runtime, leak_check, gate, part):
    actor = Sleeper.remote()
    ancestors = ray.get(actor.ancestors.remote())
    task = ray.remote(lambda: gate.pass_through())
    stored = ray.put(np.ones(2**18))
    unfinished = [actor.sleep.remote(), *(task.remote() for _ in range(4))]
    gate.wait_for_arrivals(2)

    os.kill(ancestors[["template", "daemon", "control"].index(part)], signal.SIGKILL)

    for attempt in [
        *(lambda ref=ref: ref for ref in unfinished),
        task.remote,
        actor.sleep.remote,
        lambda: Sleeper.remote().sleep.remote(),
        lambda: ray.put(np.ones(2**18)),
        lambda: stored,
    ]:
        with pytest.raises(RayError) as caught:
            ray.get(attempt(), timeout=PATIENCE)
        assert not isinstance(caught.value, TimeoutError)
    survivors = set() if part == "control" else {ancestors[2]}  # Control outlives any node.
    wait_until(
        lambda: {process.pid for process in leaks.marked_processes(leak_check.mark)} == survivors,
        "the node's processes have ended",
    )
    ray.shutdown()
    assert not remains(leak_check)
    assert ray.get(ray.remote(lambda: 1).remote()) == 1


def test_a_joined_driver_gets_an_error_when_the_runtime_ends(runtime, tmp_path):
    source = """
        import time
        import localray as ray

        ref = ray.remote(lambda: time.sleep(1000)).remote()
        print("waiting", flush=True)
        ray.get(ref)
    """
    with start_driver(tmp_path, source, env={"RAY_ADDRESS": runtime["address"]}) as driver:
        driver.stdout.readline()
        ray.shutdown()
        _, stderr = driver.communicate(timeout=PATIENCE)

    assert "RaySystemError" in stderr
