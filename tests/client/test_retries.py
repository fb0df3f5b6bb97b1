"""When a task runs again, and when it must not."""

import os
import signal
import sys
from collections import Counter

import numpy as np
import pytest

import localray as ray
from localray.exceptions import RayTaskError, WorkerCrashedError
from tests.support import PATIENCE, start_driver, wait_for_exit, wait_until


@ray.remote
def flaky(gate, *mishaps):
    """Meet the next mishap on each attempt. With none left, return the attempt's number."""
    attempt = gate.arrive()
    if attempt > len(mishaps):
        return attempt
    if mishaps[attempt - 1] == "crash":
        os._exit(1)
    raise mishaps[attempt - 1]


@ray.remote
def logged(log, number, crashes):
    with open(log, "a") as file:
        file.write(f"{number}\n")
    if crashes and log.read_text().split().count(str(number)) <= crashes:
        os._exit(1)
    return number


def runs_in(log):
    return Counter(map(int, log.read_text().split()))


@pytest.mark.parametrize(
    ("options", "attempts"), [({}, 4), ({"max_retries": 0}, 1), ({"max_retries": 1}, 2)], ids=str
)
def test_a_task_that_keeps_crashing_runs_out_of_retries(runtime, gate, options, attempts):
    with pytest.raises(WorkerCrashedError, match="died unexpectedly"):
        ray.get(flaky.options(**options).remote(gate, *["crash"] * 10))

    assert len(gate.arrivals()) == attempts


def test_the_last_retry_may_succeed(runtime, gate):
    assert ray.get(flaky.options(max_retries=2).remote(gate, "crash", "crash")) == 3


def test_minus_one_retries_without_limit(runtime, gate):
    tireless = flaky.options(max_retries=-1, retry_exceptions=True)

    assert ray.get(tireless.remote(gate, *["crash", KeyError] * 5)) == 11


def test_sys_exit_in_a_task_is_a_crash(runtime, gate):
    leave = ray.remote(max_retries=1)(lambda: gate.arrive() and sys.exit(0))

    with pytest.raises(WorkerCrashedError):
        ray.get(leave.remote())

    assert len(set(gate.arrivals())) == 2


def test_a_killed_task_runs_again_with_its_arguments_and_feeds_its_dependants(runtime, gate):
    @ray.remote(num_returns=2)
    def total(by_value, by_ref, box):
        gate.pass_through()
        return by_value.sum() + by_ref.sum(), ray.get(box[0])

    large = np.ones(100_000)
    # The driver keeps no ref to an argument: only the task does.
    parts = total.remote(large, ray.put(large), [ray.put(5)])
    dependant = ray.remote(lambda left, right: left + right).remote(*parts)

    os.kill(gate.wait_for_arrivals()[0], signal.SIGKILL)
    gate.wait_for_arrivals(2)
    gate.open()

    assert ray.get(dependant) == 200_005


def test_a_retry_keeps_the_task_id(runtime, gate, tmp_path):
    @ray.remote
    def identify():
        with open(tmp_path / "ids", "a") as ids:
            print(ray.get_runtime_context().get_task_id(), file=ids)
        if gate.arrive() == 1:
            os._exit(1)

    ref = identify.remote()
    ray.get(ref)

    assert (tmp_path / "ids").read_text().split() == [ref.task_id().hex()] * 2


def test_a_child_is_retried_without_its_parent(runtime, new_gate):
    parent_gate, child_gate = new_gate(), new_gate()
    parent = ray.remote(lambda: (parent_gate.arrive(), ray.get(flaky.remote(child_gate, "crash"))))

    assert ray.get(parent.remote()) == (1, 2)


def test_an_exception_is_not_retried_by_default(runtime, gate):
    with pytest.raises(KeyError):
        ray.get(flaky.options(max_retries=5).remote(gate, KeyError))

    assert len(gate.arrivals()) == 1


def test_retry_exceptions_retries_any_exception(runtime, gate):
    assert ray.get(flaky.options(retry_exceptions=True).remote(gate, KeyError, OSError)) == 3


def test_crashes_and_exceptions_share_the_retries_and_the_last_error_is_raised(runtime, gate):
    limited = flaky.options(max_retries=2, retry_exceptions=True)

    with pytest.raises(OSError, match="third") as caught:
        ray.get(limited.remote(gate, KeyError, "crash", OSError("third")))

    assert isinstance(caught.value, RayTaskError)
    assert len(gate.arrivals()) == 3


def test_a_list_retries_its_classes_and_their_subclasses_only(runtime, gate):
    class Transient(Exception):
        pass

    choosy = flaky.options(max_retries=10, retry_exceptions=[LookupError, Transient])

    with pytest.raises(ValueError):
        ray.get(choosy.remote(gate, KeyError, Transient, "crash", ValueError))

    assert len(gate.arrivals()) == 4


def test_a_list_matches_the_error_of_a_child_task(runtime, gate):
    parent = ray.remote(retry_exceptions=[KeyError])(lambda: ray.get(flaky.remote(gate, KeyError)))

    assert ray.get(parent.remote()) == 2


def test_retry_exceptions_does_not_rerun_a_failed_argument(runtime, gate):
    dependant = ray.remote(max_retries=2, retry_exceptions=True)(lambda value: value)

    with pytest.raises(KeyError):
        ray.get(dependant.remote(flaky.remote(gate, KeyError)), timeout=PATIENCE)

    assert len(gate.arrivals()) == 1


def test_nothing_runs_twice_in_a_burst_with_slow_calls_in_it(runtime, tmp_path):
    @ray.remote
    def uneven(number):
        if number % 200 == 199:
            sum(range(3_000_000))  # Long enough for calls queued behind it to be moved.
        with open(tmp_path / "log", "a") as log:
            log.write(f"{number}\n")

    ray.get([uneven.remote(number) for number in range(1000)])

    assert runs_in(tmp_path / "log") == Counter(range(1000))


def test_a_crash_in_a_burst_costs_only_the_running_task_a_retry(runtime, tmp_path):
    log, crashers = tmp_path / "log", range(400, 406)
    # Each crasher needs its one retry for itself, and is queued right behind the others.
    once = logged.options(max_retries=1)

    refs = [once.remote(log, number, int(number in crashers)) for number in range(500)]

    assert ray.get(refs) == list(range(500))
    assert runs_in(log) == Counter(range(500)) + Counter(crashers)


def test_a_crash_in_a_burst_without_retries_fails_only_the_running_task(runtime, tmp_path):
    log = tmp_path / "log"
    never = logged.options(max_retries=0)
    refs = [never.remote(log, number, int(number == 400)) for number in range(500)]

    with pytest.raises(WorkerCrashedError):
        ray.get(refs.pop(400))

    assert ray.get(refs) == [number for number in range(500) if number != 400]
    assert runs_in(log) == Counter(range(500))


def test_the_death_of_an_idle_worker_costs_no_task_a_retry(runtime):
    getpid = ray.remote(max_retries=0)(lambda: os.getpid())
    pid = ray.get(getpid.remote())
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the worker is idle")

    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)

    assert pid not in ray.get([getpid.remote() for _ in range(10)])


def test_a_task_whose_reply_dies_with_its_worker_has_had_its_attempt(runtime, tmp_path):
    ran = tmp_path / "ran"
    source = f"""
        import os, signal
        import localray as ray

        @ray.remote(max_retries=0, num_returns=100)
        def flood(caller):
            if not os.path.exists({str(ran)!r}):
                os.kill(caller, signal.SIGSTOP)  # So most of the reply stays in this process.
            with open({str(ran)!r}, "a") as file:
                print(os.getpid(), file=file)
            return [bytes(90_000)] * 100

        ray.init({ray.get_runtime_context().gcs_address!r}, log_to_driver=False)
        try:
            ray.get(flood.remote(os.getpid()))
        except ray.exceptions.WorkerCrashedError:
            print("crashed")
    """
    with start_driver(tmp_path, source) as driver:
        try:
            worker = int(wait_until(lambda: ran.exists() and ran.read_text(), "the task has run"))
            wait_until(lambda: ray.available_resources()["CPU"] == 2, "its lease is over")
            os.kill(worker, signal.SIGKILL)
            driver.send_signal(signal.SIGCONT)
            stdout, _ = driver.communicate(timeout=PATIENCE)
        finally:
            driver.kill()

    assert (stdout, ran.read_text()) == ("crashed\n", f"{worker}\n")
