"""Cancelling a task at each stage of its life."""

import builtins
import os
import sys
import time

import pytest

import localray as ray
from localray.exceptions import TaskCancelledError, WorkerCrashedError
from tests.support import PATIENCE, is_running, run_driver, wait_for_exit, wait_until

either_way = pytest.mark.parametrize("force", [False, True], ids=["gently", "by force"])


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
def run_forever(gate):
    gate.arrive()
    while True:
        time.sleep(0.01)


def assert_cancelled(ref, force=False):
    # As in Ray, a task that is killed while it runs counts as a crash.
    with pytest.raises((TaskCancelledError, WorkerCrashedError) if force else TaskCancelledError):
        ray.get(ref, timeout=PATIENCE)


def wait_until_idle():
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "both CPUs are free")


@either_way
def test_a_queued_task_never_runs(runtime, new_gate, force):
    busy, ran = new_gate(), new_gate()
    holder = call.options(num_cpus=2).remote(busy.pass_through)
    busy.wait_for_arrivals()
    queued, behind = call.remote(ran.arrive), call.remote(abs, -1)

    ray.cancel(queued, force=force)

    assert_cancelled(queued)
    busy.open()
    assert ray.get([holder, behind]) == [None, 1]
    assert ran.arrivals() == []


@either_way
@pytest.mark.init(num_cpus=1)
def test_cancelling_a_task_queued_in_a_burst_spares_its_neighbours(runtime, new_gate, force):
    busy, ran = new_gate(), new_gate()
    ray.get([call.remote(abs, n) for n in range(300)])
    running, queued, behind = (call.remote(f) for f in (busy.pass_through, ran.arrive, int))
    busy.wait_for_arrivals()

    ray.cancel(queued, force=force)

    assert_cancelled(queued)
    busy.open()
    assert ray.get([running, behind]) == [None, 0]
    assert (len(busy.arrivals()), len(ran.arrivals())) == (1, 0)


def test_a_task_that_fits_nowhere_can_be_cancelled(runtime):
    ref = call.options(num_cpus=64).remote(int)

    ray.cancel(ref)

    assert_cancelled(ref)


def test_cancelling_a_task_that_waits_for_an_argument_spares_the_argument(runtime, gate):
    argument = call.remote(gate.pass_through)
    waiting = call.remote(lambda _: gate.arrive(), argument)

    ray.cancel(waiting)

    assert_cancelled(waiting)
    gate.open()
    assert ray.get(argument) is None
    wait_until_idle()
    assert len(gate.arrivals()) == 1


def test_every_return_and_every_dependant_is_cancelled(runtime, gate):
    first, second = run_forever.options(num_returns=2).remote(gate)
    dependant = call.remote(abs, first)
    gate.wait_for_arrivals()

    ray.cancel(second)

    for ref in first, second, dependant:
        assert_cancelled(ref)


@pytest.mark.parametrize("activity", ["sleeping", "spinning", "reading", "getting"])
def test_a_running_task_is_interrupted_and_its_worker_lives(runtime, new_gate, activity):
    started, cleaned_up = new_gate(), new_gate()

    def keep_busy():  # Right under a `try`, Python 3.14 lets an interrupt of this loop escape it.
        while True:
            if activity == "sleeping":
                time.sleep(1000)
            elif activity == "reading":
                os.read(os.pipe()[0], 1)
            elif activity == "getting":
                ray.get(call.options(num_cpus=64).remote(int))

    @ray.remote
    def work():
        try:
            started.arrive()
            keep_busy()
        except KeyboardInterrupt:
            cleaned_up.arrive()
            raise

    ref = work.remote()
    [pid] = started.wait_for_arrivals()

    ray.cancel(ref)

    assert_cancelled(ref)
    assert cleaned_up.wait_for_arrivals() == [pid]
    assert ray.get([call.remote(abs, -n) for n in range(10)]) == list(range(10))
    assert is_running(pid)


def test_cancel_works_under_a_driver_that_ignores_sigint(tmp_path):
    # A shell starts background jobs that way, and child processes inherit it.
    stdout, _ = run_driver(
        tmp_path,
        f"""
        import os, signal, time
        import localray as ray

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray.init("local", num_cpus=1)
        started = os.path.abspath("started")
        ref = ray.remote(lambda: os.mkdir(started) or time.sleep(1000)).remote()
        while not os.path.exists(started):
            ray.wait([ref], timeout=0.01)
        ray.cancel(ref)
        try:
            ray.get(ref, timeout={PATIENCE})
        except ray.exceptions.TaskCancelledError:
            print("cancelled")
        """,
    )

    assert "cancelled" in stdout


def test_force_kills_the_worker_of_a_task_that_holds_the_gil(runtime, gate):
    ref = call.remote(lambda: gate.arrive() + sum(range(10**15)))
    [pid] = gate.wait_for_arrivals()

    ray.cancel(ref, force=True)

    assert_cancelled(ref, force=True)
    wait_for_exit(pid)
    wait_until_idle()


def test_force_ends_a_task_that_ignored_a_gentle_cancel(runtime, new_gate):
    started, ignored = new_gate(), new_gate()

    @ray.remote
    def stubborn():
        try:
            started.pass_through()
        except KeyboardInterrupt:
            ignored.pass_through()

    ref = stubborn.remote()
    [pid] = started.wait_for_arrivals()
    ray.cancel(ref)
    ignored.wait_for_arrivals()

    ray.cancel(ref, force=True)

    assert_cancelled(ref, force=True)
    wait_for_exit(pid)


@either_way
def test_a_cancelled_task_is_not_retried(runtime, gate, force):
    ref = run_forever.options(max_retries=-1, retry_exceptions=True).remote(gate)
    gate.wait_for_arrivals()

    ray.cancel(ref, force=force)

    assert_cancelled(ref, force)
    wait_until_idle()
    assert len(gate.arrivals()) == 1


def test_a_task_that_swallows_the_interrupt_sees_is_canceled_and_may_return(runtime, gate):
    @ray.remote
    def watch():
        before = ray.get_runtime_context().is_canceled()
        try:
            gate.pass_through()
        except KeyboardInterrupt:
            return before, ray.get_runtime_context().is_canceled()

    ref = watch.remote()
    gate.wait_for_arrivals()

    ray.cancel(ref)

    assert ray.get(ref, timeout=PATIENCE) == (False, True)
    later = [call.remote(lambda: ray.get_runtime_context().is_canceled()) for _ in range(10)]
    assert ray.get(later) == [False] * 10


@either_way
def test_cancel_reaches_children_and_grandchildren(runtime, gate, force):
    def child():
        return ray.get([run_forever.remote(gate) for _ in range(3)])

    ref = call.remote(lambda: ray.get(call.remote(child)))
    gate.wait_for_arrivals(2)

    ray.cancel(ref, force=force)

    assert_cancelled(ref, force)
    assert ray.get(call.options(num_cpus=2).remote(abs, -1), timeout=PATIENCE) == 1


def test_children_outlive_a_cancel_that_is_not_recursive(runtime, new_gate):
    started, finished = new_gate(), new_gate()

    def child():
        started.pass_through()
        finished.arrive()

    ref = call.remote(lambda: ray.get(call.remote(child)))
    pids = started.wait_for_arrivals()

    ray.cancel(ref, recursive=False)

    assert_cancelled(ref)
    started.open()
    assert finished.wait_for_arrivals() == pids


def test_a_task_can_cancel_through_a_ref_that_it_was_given(runtime, gate):
    ref = run_forever.remote(gate)
    gate.wait_for_arrivals()

    ray.get(call.remote(lambda box: ray.cancel(box[0]), [ref]))

    assert_cancelled(ref)


def test_the_driver_can_cancel_a_task_that_a_worker_submitted(runtime, gate):
    ref = ray.get(call.remote(lambda: run_forever.remote(gate)))
    gate.wait_for_arrivals()

    ray.cancel(ref)

    assert_cancelled(ref)


@pytest.mark.init(num_cpus=1)
def test_cancelling_again_does_not_hit_the_workers_next_task(runtime, new_gate):
    first_gate, next_gate = new_gate(), new_gate()
    first = run_forever.remote(first_gate)
    first_gate.wait_for_arrivals()
    following = call.remote(next_gate.pass_through)

    ray.cancel(first)
    ray.cancel(first)
    assert_cancelled(first)
    next_gate.wait_for_arrivals()
    ray.cancel(first)
    ray.cancel(first, force=True)

    next_gate.open()
    assert ray.get(following) is None
    assert len(next_gate.arrivals()) == 1
    assert_cancelled(first)


@either_way
def test_cancelling_what_is_finished_changes_nothing(runtime, force):
    succeeded, failed, put = call.remote(abs, -1), call.remote(int, "x"), ray.put(2)
    ray.wait([succeeded, failed], num_returns=2)

    for ref in succeeded, failed, put:
        assert ray.cancel(ref, force=force) is None

    assert ray.get([succeeded, put]) == [1, 2]
    with pytest.raises(ValueError):
        ray.get(failed)


@either_way
def test_cancel_may_race_the_start_of_a_worker(runtime, gate, force):
    for attempt in range(10):
        # A new environment needs a new worker, and each delay meets it at another stage.
        ref = run_forever.options(runtime_env={"env_vars": {"TRY": str(attempt)}}).remote(gate)
        ray.wait([ref], timeout=attempt**2 / 2000)

        ray.cancel(ref, force=force)

        assert_cancelled(ref, force)
    wait_until_idle()


def test_cancel_may_race_completion_and_hits_only_its_target(runtime):
    refs = [call.remote(sum, range(n)) for n in range(600)]

    for ref in refs[::2]:
        ray.cancel(ref)

    assert ray.get(refs[1::2], timeout=PATIENCE) == [sum(range(n)) for n in range(1, 600, 2)]

    def outcome(ref):
        try:
            return ray.get(ref, timeout=PATIENCE)
        except TaskCancelledError:
            return "cancelled"

    for n in range(0, 600, 2):
        assert outcome(refs[n]) == outcome(refs[n]) in ("cancelled", sum(range(n)))


@pytest.mark.init(num_cpus=1)
def test_a_worker_that_is_interrupted_in_an_import_is_replaced(runtime, gate, tmp_path):
    (tmp_path / "slow_library.py").write_text("import builtins\nbuiltins.gate.pass_through()\n")

    @ray.remote
    def load():
        builtins.gate = gate
        sys.path.append(str(tmp_path))
        import slow_library  # noqa: F401

    ref = load.remote()
    (pid,) = gate.wait_for_arrivals()
    ray.cancel(ref)

    assert_cancelled(ref)
    assert ray.get(call.remote(os.getpid)) != pid
