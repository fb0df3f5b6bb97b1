"""However often signals come, an interrupt finds all of a helper's steps done, or none."""

import itertools
import operator
import signal
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest

from localray.core import atomic, locks


class Interrupt(BaseException):
    pass


@pytest.fixture
def interrupt_often():
    """Calls a function in a loop that a signal's handler breaks, 300 times over."""
    is_armed = False

    def on_signal(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise Interrupt

    def repeat(step):
        while True:
            step()

    def run(step, check):
        nonlocal is_armed
        for _ in range(300):
            try:
                is_armed = True
                repeat(step)
            except Interrupt:
                check()

    previous = signal.signal(signal.SIGVTALRM, on_signal)  # pytest-timeout has the usual alarm.
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.0001, 0.0001)
    yield run
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


def same_length(first, second):
    def check():
        assert len(first) == len(second)
        first.clear()
        second.clear()

    return check


def test_plain_python_is_split_by_these_interrupts(interrupt_often):
    first, second = [], []

    def step():
        operator.iadd(first, [1])
        operator.iadd(second, [1])

    with pytest.raises(AssertionError):
        interrupt_often(step, same_length(first, second))


def test_run_all(interrupt_often):
    first, second = [], []
    steps = partial(first.append, 1), partial(second.append, 1)

    interrupt_often(partial(atomic.run_all, *steps), same_length(first, second))


def test_append_to_both(interrupt_often):
    first, second = deque(), deque()

    interrupt_often(partial(atomic.append_to_both, first, 1, second, 2), same_length(first, second))


def test_record_result(interrupt_often):
    results, effects = [], []
    step = partial(atomic.record_result, results, list.append, effects, 1)

    interrupt_often(step, same_length(results, effects))


def test_record_next(interrupt_often):
    latest, numbers = deque([0], maxlen=1), itertools.count(1)

    def check():
        assert latest[0] == next(numbers) - 1
        latest.append(latest[0] + 1)

    interrupt_often(partial(atomic.record_next, latest, numbers), check)


def test_a_lock_is_never_left_held(interrupt_often):
    lock = locks.plain()

    def step():
        with lock:
            pass

    def check():
        assert not lock.locked()

    interrupt_often(step, check)


def test_call_if_still_calls_only_while_the_attribute_is_unchanged():
    owner, items = SimpleNamespace(call="running"), [1, 2]

    assert atomic.call_if_still(owner, "call", owner.call, items.pop)
    assert not atomic.call_if_still(owner, "call", "another", items.pop)
    assert items == [1]
