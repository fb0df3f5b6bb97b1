"""Leases and calls sent ahead must not show, even when a caller is stopped or slow."""

import atexit
import os
import random
import signal
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import localray as ray
from tests.in_workers.callers import Caller, note
from tests.support import PATIENCE, run_driver, wait_until

BULKY = 90_000  # Bytes. It travels inline, and a few fill a socket.


def runs_in(log):
    return Counter(map(int, log.read_text().split())) if log.exists() else Counter()


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def caller(runtime):
    """An actor that submits calls, and its pid."""
    actor = Caller.remote()
    return actor, ray.get(actor.pid.remote())


@pytest.mark.parametrize("size", [1, BULKY])
def test_a_stopped_caller_hoards_no_worker_and_then_finishes_each_task_once(
    caller, gate, tmp_path, size
):
    (actor, pid), log = caller, tmp_path / "log"

    @ray.remote
    def work(number):
        if number == 100:
            gate.pass_through()
        note(log, number)
        return bytes([number]) * size

    actor.submit.remote(lambda: [work.remote(number) for number in range(250)])
    gate.wait_for_arrivals()

    with stopped(pid):
        gate.open()
        assert ray.get(ray.remote(num_cpus=2)(lambda: "ran").remote(), timeout=PATIENCE) == "ran"

    assert ray.get(actor.results.remote()) == [bytes([number]) * size for number in range(250)]
    assert runs_in(log) == Counter(range(250))


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_stopped_caller_does_not_stall_an_actors_other_callers(caller, gate, concurrency):
    actor, pid = caller

    @ray.remote(max_concurrency=concurrency)
    class Server:
        def bulky(self, number):
            gate.pass_through()
            return bytes([number]) * BULKY

    server = Server.remote()
    ray.get(actor.submit.remote(lambda: [server.bulky.remote(number) for number in range(30)]))
    gate.wait_for_arrivals()

    with stopped(pid):
        gate.open()
        for number in range(40):
            assert ray.get(server.bulky.remote(number), timeout=PATIENCE)[0] == number

    assert ray.get(actor.results.remote()) == [bytes([number]) * BULKY for number in range(30)]


def test_a_retiring_worker_keeps_its_reply_for_a_stopped_caller(caller, gate):
    actor, pid = caller

    @ray.remote(max_calls=1, max_retries=0, num_returns=20)
    def bulky():
        atexit.register(os._exit, 0)  # Saves waiting for the time limit on an exit.
        gate.pass_through()
        return [bytes(BULKY)] * 20

    ray.get(actor.submit.remote(lambda: bulky.remote()))
    gate.wait_for_arrivals()

    with stopped(pid):
        gate.open()
        wait_until(lambda: ray.available_resources().get("CPU") == 2, "the task is over")
        ray.get(Caller.remote().pid.remote())

    assert ray.get(actor.results.remote()) == [bytes(BULKY)] * 20
    assert len(gate.arrivals()) == 1


@pytest.mark.parametrize("callers", [1, 3])
def test_no_task_runs_twice_in_a_mix_of_short_long_and_blocking_calls(runtime, tmp_path, callers):
    log, count = tmp_path / "log", 1500 // callers

    @ray.remote
    def mixed(number, kind):
        if kind == "long":
            time.sleep(0.015 + number % 15 / 1000)  # Either side of when calls are taken back.
        elif kind == "blocking":
            ray.get(mixed.remote(-number - 1, "short"))
        if number >= 0:
            note(log, number)
        return bytes(BULKY) if kind == "bulky" else number

    def burst(first):
        kinds = random.Random(first).choices(
            ["short", "bulky", "long", "blocking"], [90, 6, 2, 2], k=count
        )
        results = ray.get([mixed.remote(first + n, kind) for n, kind in enumerate(kinds)])
        return all(result in (first + n, bytes(BULKY)) for n, result in enumerate(results))

    others = [ray.remote(burst).remote(count * n) for n in range(1, callers)]

    assert burst(0) and all(ray.get(others))
    assert runs_in(log) == Counter(range(1500))


def test_cancelling_in_a_burst_spares_the_other_calls(runtime, tmp_path):
    log = tmp_path / "log"
    work = ray.remote(lambda number: note(log, number) or number)
    ray.get([work.remote(-1) for _ in range(100)])

    refs = [work.remote(number) for number in range(600)]
    for ref in refs[::3]:
        ray.cancel(ref)
    ray.wait(refs, num_returns=len(refs))

    spared = [number for number in range(600) if number % 3]
    assert ray.get([refs[number] for number in spared]) == spared
    assert max(runs for number, runs in runs_in(log).items() if number >= 0) == 1


@pytest.mark.parametrize(("seconds", "tasks"), [(0.025, 20), (0.7, 1)])
def test_a_driver_whose_thread_hogs_the_gil_still_makes_progress(tmp_path, seconds, tasks):
    source = f"""
        import ctypes, threading, time
        import localray as ray

        @ray.remote
        def work(number):
            with open("log", "a") as log:
                log.write(f"{{number}}\\n")

        def hog():
            while not finished.is_set():
                ctypes.PyDLL(None).usleep({int(seconds * 1e6)})  # PyDLL keeps the GIL.

        ray.init(num_cpus=1)
        ray.get([work.remote(-1) for _ in range(50)])
        while ray.available_resources().get("CPU") != 1:  # The next task needs a new lease.
            time.sleep(0.01)
        finished = threading.Event()
        threading.Thread(target=hog, daemon=True).start()
        try:
            ray.get([work.remote(number) for number in range({tasks})], timeout={PATIENCE})
        finally:
            finished.set()
    """
    run_driver(tmp_path, source)

    assert runs_in(tmp_path / "log") == Counter([-1] * 50) + Counter(range(tasks))


def test_a_task_that_a_dying_worker_never_read_is_not_blamed_once_the_queue_is_empty(runtime):
    getpid = ray.remote(max_retries=0)(lambda: os.getpid())
    pid = ray.get(getpid.remote())
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the worker is idle")

    os.kill(pid, signal.SIGSTOP)  # As in a slow death, its socket stays open.
    try:
        refs = [getpid.remote() for _ in range(10)]
        assert len(ray.wait(refs, num_returns=9, timeout=PATIENCE)[0]) == 9
    finally:
        os.kill(pid, signal.SIGKILL)

    assert pid not in ray.get(refs, timeout=PATIENCE)
