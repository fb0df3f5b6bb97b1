"""The `timeout` option: what it counts, and that nothing outlasts it."""

import collections
import itertools
import os
import time

import pytest

import localray as ray
from localray.exceptions import TaskCancelledError, TaskTimeoutError
from localray.util.state import list_workers
from tests.support import PATIENCE, wait_for_exit, wait_until

SHORT = 0.1
AMPLE = 1.0  # For a task that does nothing, on a busy machine.


@ray.remote
def call(function, *args):
    return function(*args)


def get(refs):
    return ray.get(refs, timeout=PATIENCE)


def hang():
    time.sleep(1000)


def hold_the_gil():
    collections.deque(itertools.repeat(0), 0)  # One call into C, which never looks for signals.


def ignore_interrupts():
    while True:
        try:
            hang()
        except KeyboardInterrupt:
            continue


@pytest.mark.init(num_cpus=1)
def test_one_task_of_many_that_never_ends_fails_alone(runtime):
    limited = call.options(timeout=AMPLE)
    pid = get(limited.remote(os.getpid))
    refs = [limited.remote(hang if number == 500 else os.getpid) for number in range(1000)]

    with pytest.raises(TaskTimeoutError, match=r"(?s)call ran .* timeout=1 seconds.*in hang"):
        get(refs.pop(500))
    assert set(get(refs)) == {pid}  # Though half of them waited for longer than their timeout.


def test_a_task_that_will_not_stop_is_killed(runtime, gate):
    def stubborn(way):
        gate.arrive()
        way()

    limited = call.options(timeout=AMPLE)
    for ref in [limited.remote(stubborn, way) for way in (hold_the_gil, ignore_interrupts)]:
        with pytest.raises(TaskTimeoutError, match="its worker was killed"):
            get(ref)

    first, second = gate.arrivals()
    wait_for_exit(first)
    wait_for_exit(second)
    assert get(call.options(num_cpus=2).remote(int)) == 0
    (worker,) = list_workers(filters=[("pid", "=", first)], detail=True)
    assert "ran past its timeout" in worker.exit_detail


def test_a_late_result_is_discarded(runtime):
    def swallow():
        try:
            hang()
        except KeyboardInterrupt:
            return "late"

    with pytest.raises(TimeoutError):
        ray.get(call.options(timeout=SHORT).remote(swallow))


def test_retry_exceptions_covers_both_ways_of_timing_out(runtime, gate):
    def third_time_lucky():
        return [hang, hold_the_gil, int][gate.arrive() - 1]()

    patient = call.options(timeout=AMPLE / 2, retry_exceptions=[TaskTimeoutError])
    assert get(patient.remote(third_time_lucky)) == 0
    assert len(gate.arrivals()) == 3


def test_what_an_overdue_task_submitted_is_cancelled(runtime):
    with pytest.raises(TaskTimeoutError):
        get(call.options(timeout=SHORT).remote(lambda: ray.get(call.remote(hang))))
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "both CPUs are free")


def test_a_task_with_a_timeout_can_still_be_cancelled(runtime, gate):
    ref = call.options(timeout=1000).remote(gate.pass_through)
    gate.wait_for_arrivals()
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        get(ref)


def test_a_generator_is_timed_only_while_it_runs(runtime):
    @ray.remote(timeout=AMPLE / 2, _generator_backpressure_num_objects=1)
    def items():
        yield from range(2)
        hang()

    stream = items.remote()
    ray.wait([stream])
    assert not ray.wait([stream.completed()], timeout=1.7)[0]  # Beyond the grace, too.
    *refs, last = stream
    assert get(refs) == [0, 1]
    with pytest.raises(TaskTimeoutError, match="in hang"):
        get(last)


def test_bad_timeouts_are_refused():
    for value, error in (0, ValueError), (float("nan"), ValueError), ("1", TypeError):
        with pytest.raises(error, match="timeout"):
            call.options(timeout=value)
    with pytest.raises(ValueError, match="option of tasks"):
        ray.method(timeout=1)
